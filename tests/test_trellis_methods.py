"""w3a8 to w6a8 with all that the other methods work with."""

import copy
import json
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dqc
from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.backends.trellis import decode_for_one_matmul
from dqc.quant_methods import spec_for
from dqc.quant_methods.trellis import search_in_torch
from tests.support.loras import write_lora
from tests.support.models import flux, paint, quantized, relative_error, run_flux, structured_inputs, toy
from tests.support.simulated_card import simulated_card

CPU, VERSION_2 = torch.device("cpu"), Path(__file__).with_name("fixtures") / "version-2"
EVERY_WIDTH = {"method": "w4a8", "overrides": {"*.to_q": "w3a8", "*.to_k": "w5a8", "*.proj_out": "w6a8"}}


@pytest.mark.parametrize(
    ("method", "activations"), [("w3a8", None), ("w4a8", "none"), ("w5a8", "none"), ("w6a8", None)]
)
def test_every_willing_backend_passes_the_check(method, activations):
    problem = Problem(spec_for(method, activations), 19, 259, torch.bfloat16, CPU)
    trial, willing = Trial.of(problem), [b for b in BACKENDS.values() if b.refusal(problem) is None]
    assert not any(trial.fault(backend) for backend in willing)
    assert any(backend.native for backend in willing) == (activations is None)


def test_layers_share_one_scratch_buffer_and_threads_do_not():
    scheme, places = spec_for("w4a8").weights, []

    def decode(rows):
        weight = scheme.quantize(torch.randn(rows, 128))
        places.append(decode_for_one_matmul(scheme.trellis, weight))
        assert torch.equal(places[-1] * weight.scales, weight.dequantize())

    decode(9), decode(4), (thread := threading.Thread(target=decode, args=(4,))).start()
    thread.join()
    assert places[0].data_ptr() == places[1].data_ptr() != places[2].data_ptr()


def test_streaming_saving_and_updating_all_give_the_same_model(tmp_path):
    flux(0, 1).save_pretrained(tmp_path / "source")
    streamed, in_place = dqc.load(tmp_path / "source", EVERY_WIDTH), flux(0, 1)
    assert {row.method for row in dqc.quantize(in_place, EVERY_WIDTH)} == {"none", "w3a8", "w4a8", "w5a8", "w6a8"}
    dqc.save(streamed, tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["format_version"] == 3
    updated, expected = dqc.load(tmp_path / "saved"), run_flux(in_place)
    assert torch.equal(run_flux(streamed), expected)
    assert torch.equal(run_flux(updated), expected)
    assert relative_error(expected, run_flux(flux(0, 1))) < 0.03
    dqc.update_weights(updated, {name: -tensor for name, tensor in flux(0, 1).state_dict().items()})
    assert not torch.equal(run_flux(updated), expected)
    dqc.update_weights(updated, flux(0, 1).state_dict())
    assert torch.equal(run_flux(updated), expected)


def test_the_checkpoint_of_version_2_computes_what_it_did():
    model, expected = (
        dqc.load(VERSION_2 / "trellis", dtype="float32"),
        load_file(VERSION_2 / "trellis-outputs.safetensors"),
    )
    assert relative_error(run_flux(model), expected["trellis"]) < 0.2 * relative_error(*expected.values())


@pytest.mark.slow
def test_text_encoders_adapters_offload_and_compile_work_together(tmp_path):
    recipe = {"method": "w5a8", "include": "transformer_blocks.0.*", "components": {"text_encoder_2": "w6a8"}}
    pipe, original, lora = toy(recipe), toy(), write_lora(tmp_path, 1)
    for own in (pipe, original):
        own.load_lora_weights(lora)
    expected = paint(pipe)
    assert 0 < relative_error(expected, paint(original)) < 0.03
    pipe.transformer.enable_group_offload(CPU, num_blocks_per_group=1)
    dqc.compile_blocks(pipe, backend="eager", fullgraph=True)
    assert torch.equal(paint(pipe), expected)


@pytest.mark.slow
def test_inductor_computes_what_eager_does():
    layer, x = quantized(nn.Linear(256, 24), "w3a8"), torch.randn(20, 256)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True)(x), layer(x))


def test_a_convolution_is_coded_as_a_matrix():
    original, x = nn.Conv2d(32, 8, 3, bias=False), torch.randn(1, 32, 8, 8)
    layer = quantized(copy.deepcopy(original), "w5a8")
    assert layer.weight_codes.shape == (8, 32 * 9 * 5 // 8)
    assert 0.02 < relative_error(layer(x), original(x)) < 0.045


def test_gptq_lowers_the_error_on_new_inputs():
    original, (*inputs, new) = nn.Linear(320, 48), structured_inputs(320, 9)
    original.weight[5] = 0
    before = quantized(copy.deepcopy(original), "w4a8")
    after = quantized(copy.deepcopy(original), {"method": "w4a8", "gptq": True}, inputs=inputs)
    assert relative_error(after(**new), original(**new)) < 0.8 * relative_error(before(**new), original(**new))
    assert not after.dequantize()[5].any()


@pytest.mark.parametrize(("triton", "backend"), [(False, "trellis_plain_int_mm"), (True, "trellis_triton_int8")])
def test_a_card_encodes_the_same_bytes_and_keeps_no_decoded_copy(triton, backend, monkeypatch):
    # The PTX executor is slow over the backend's check and a whole search. The kernels' own tests cover those.
    monkeypatch.setattr("dqc.backends.check.Trial.fault", lambda trial, backend: None)
    monkeypatch.setattr("dqc.kernels.gpu.trellis.search", search_in_torch)
    original, x = nn.Linear(32, 4), torch.randn(20, 32)
    here = quantized(copy.deepcopy(original), "w4a8")
    expected = here(x)
    with simulated_card(capability=(8, 9), triton=triton):
        there = quantized(copy.deepcopy(original).to("cuda"), "w4a8", backend=backend)
        torch.testing.assert_close(there(x.to("cuda")).cpu(), expected, rtol=0.02, atol=0.02)
        assert there.state_dict().keys() == {"weight_codes", "weight_scale", "bias"}
        assert all(torch.equal(tensor.cpu(), here.state_dict()[name]) for name, tensor in there.state_dict().items())
