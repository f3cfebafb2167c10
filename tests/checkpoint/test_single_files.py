"""A single file's every tensor is used, ignored under a rule, or named in an error."""

import json

import diffusers
import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import dqc
from dqc.checkpoint.foreign.tracing import trace
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.tensor_files import HeldTensor
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.families import FAMILIES
from tests.support.models import QUICK, relative_error, toy
from tests.support.single_files import (
    PREFIX,
    assert_holds,
    maker_state,
    prefixed,
    renamed,
    scaled_fp8,
    set_maker_state,
    write,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WAN, EXACT = FAMILIES["Wan 2.1"], {"rtol": 0, "atol": 0}
Type = gguf.GGMLQuantizationType


@pytest.fixture
def wan(tmp_path):
    model = WAN.build()
    model.save_config(tmp_path)
    return model


def load(folder, state, recipe=None, **options):
    return dqc.load(write(folder / "file.safetensors", state), recipe, config=folder, **options)


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("FLUX.1", "diffusion_model."),
        ("FLUX.2", PREFIX),
        ("Qwen-Image", PREFIX),
        ("Z-Image", "transformer."),
        ("Wan 2.1", "module.model."),
        ("SD3", ""),
        ("SDXL", ""),
    ],
)
def test_each_family_opens_under_any_usual_prefix(tmp_path, family, prefix):
    model = FAMILIES[family].build()
    model.save_config(tmp_path)
    stored, meant = scaled_fp8(maker_state(model), r"qkv|linear1|to_q|\.q\.|adaLN")
    opened = load(tmp_path, prefixed(prefix, stored) | {"scaled_fp8": torch.zeros(2, dtype=E4M3)})
    set_maker_state(model, meant)
    assert_holds(opened, model.state_dict(), **EXACT)
    assert any(row.method == "fp8" for row in dqc.plan_of(opened))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_plain_cast_opens_as_in_diffusers_and_takes_a_recipe(tmp_path, wan, caplog, dtype):
    state = {name: tensor.to(dtype) if tensor.ndim > 1 else tensor for name, tensor in maker_state(wan).items()}
    assert load(tmp_path, state).proj_out.weight.dtype == torch.bfloat16
    assert "dequantized" in caplog.text
    expected = type(wan).from_single_file(str(tmp_path / "file.safetensors"), config=str(tmp_path))
    dqc.quantize(expected.float(), "int8")
    assert torch.equal(WAN.run(load(tmp_path, state, "int8", dtype="float32")), WAN.run(expected))


def test_a_mixed_file_is_read_layer_by_layer(tmp_path, wan):
    state = maker_state(wan.half())
    stored, meant = scaled_fp8(state, "self_attn|cross_attn|embedding|head")
    wide = scaled_fp8(state, r"ffn\.0", "weight_scale", E5M2)
    for name in wide[0]:
        if "ffn.0.weight" in name:
            stored[name], meant[name] = wide[0][name], wide[1].get(name)
        elif name.endswith(("bias", "ffn.2.weight")):
            stored[name] = meant[name] = state[name].to(E4M3)
    stored |= {name.replace("scale_weight", "scale_input"): torch.ones(1) for name in stored if "scale_weight" in name}
    opened = load(tmp_path, stored | {"scaled_fp8": torch.zeros(0, dtype=E4M3)})
    set_maker_state(wan.float(), {name: tensor.float() for name, tensor in meant.items() if tensor is not None})
    assert_holds(opened, wan.state_dict(), rtol=1e-3, atol=1e-6)
    labels = {row.name: row.label for row in dqc.plan_of(opened)}
    assert (
        labels["blocks.0.attn1.to_q"] == labels["condition_embedder.text_embedder.linear_1"] == "fp8 per-tensor static"
    )
    assert labels["blocks.0.ffn.net.2"] == labels["patch_embedding"] == "none"
    inputs = WAN.inputs()
    result = opened(**{name: value.half() for name, value in inputs.items()}).sample
    assert relative_error(result, wan(**inputs).sample) < 0.1


def test_scales_with_no_marker_are_applied_unless_they_are_ambiguous(tmp_path, wan):
    stored, meant = scaled_fp8(maker_state(wan), r"ffn\.0", "weight_scale")
    set_maker_state(wan, meant)
    assert_holds(load(tmp_path, stored), wan.state_dict(), **EXACT)
    with pytest.raises(dqc.DqcError, match=r"blocks\.0\.ffn\.0 .* does not say how"):
        load(tmp_path, stored | {"blocks.0.ffn.0.weight": torch.ones(64, 32, dtype=torch.int8)})
    apart = {name if "scale" in name else PREFIX + name: tensor for name, tensor in stored.items()}
    with pytest.raises(dqc.DqcError, match=r"scales for blocks\.0\.ffn\.0"):
        load(tmp_path, apart)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.0.ffn.0.weight.absmax": torch.ones(4)}, "absmax"),
        ({"blocks.0.ffn.0.weight_zero_point": torch.ones(1)}, "weight_zero_point"),
        ({"blocks.2.ffn.0.weight": torch.ones(64, 32)}, r"blocks\.2\."),
        ({"blocks.1.ffn.0.bias": None}, r"lacks blocks\.1\.ffn\.net\.0\.proj\.bias"),
        ({"blocks.1.ffn.0.weight": torch.ones(32, 64)}, r"is \[32, 64\], not \[64, 32\]"),
        ({"__x0__": torch.zeros(0)}, "the flag __x0__"),
        ({"v_pred": torch.zeros(0)}, "the flag v_pred"),
        ({"blocks.0.ffn.0.weight": torch.full((64, 32), torch.nan).to(E4M3)}, "NaN"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(tmp_path, wan, change, message):
    with pytest.raises(dqc.DqcError, match=message):
        load(tmp_path, {name: tensor for name, tensor in (maker_state(wan) | change).items() if tensor is not None})


def test_a_tensor_that_diffusers_converter_overlooks_is_named(tmp_path):
    model = FAMILIES["FLUX.1"].build()
    model.save_config(tmp_path)
    state = {name.replace("_norm.scale", "_norm.weight"): tensor for name, tensor in maker_state(model).items()}
    assert_holds(load(tmp_path, state), model.state_dict(), **EXACT)
    with pytest.raises(dqc.DqcError, match=r"double_blocks\.0\.img_attn\.gate"):
        load(tmp_path, state | {"double_blocks.0.img_attn.gate": torch.ones(3)})


def test_qwens_timestep_flag_is_honoured(tmp_path):
    model = FAMILIES["Qwen-Image"].build()
    model.save_config(tmp_path)
    assert not load(tmp_path, model.state_dict()).zero_cond_t
    assert load(
        tmp_path, prefixed(PREFIX, model.state_dict() | {"__index_timestep_zero__": torch.zeros(0)})
    ).zero_cond_t


def test_with_no_config_the_usual_one_is_named(tmp_path):
    stored, _ = scaled_fp8(maker_state(FAMILIES["FLUX.1"].build()), "blocks")
    stored = renamed(stored, {"^": "diffusion_model.", r"_norm\.scale": "_norm.weight"})
    with pytest.raises(dqc.DqcError, match=r"--config.*FLUX\.1-schnell"):
        dqc.load(write(tmp_path / "flux.safetensors", stored), local_files_only=True, cache_dir=tmp_path)


def test_a_dqc_checkpoints_own_file_is_not_read_without_its_config(tmp_path, wan):
    dqc.quantize(wan, {"method": "fp8", "granularity": "tensor", "rotation": True})
    dqc.save(wan, tmp_path / "out")
    with pytest.raises(dqc.DqcError, match="part of a dqc checkpoint"):
        dqc.load(tmp_path / "out" / "diffusion_pytorch_model.safetensors", config=tmp_path)


def write_gguf(path, state, kinds):
    """Return the state that the file stands for. The gguf package cannot quantize K-quants, so those get noise."""
    writer, meant, rng = gguf.GGUFWriter(path, "flux"), {}, np.random.default_rng(0)
    writer.add_token_list([f"word{number}" for number in range(40)])
    writer.add_token_scores([0.5] * 40)
    writer.add_custom_alignment(64)
    for number, (name, tensor) in enumerate(state.items()):
        kind, values = kinds[number % len(kinds)] if tensor.ndim > 1 else Type.F32, tensor.float().numpy()
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if values.shape[-1] % block:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, block)
        if kind.name.endswith("_K"):
            data = rng.integers(0, 24, (len(values), values.shape[1] // block * size), np.uint8)
        else:
            data = gguf.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        meant[name] = torch.tensor(gguf.dequantize(data, kind)).view(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


def test_gguf_gives_the_gguf_packages_values(tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.checkpoint.tensor_files.COPY_PIECE", 1_000)
    model, file = FAMILIES["FLUX.1"].build(), tmp_path / "flux.gguf"
    model.save_config(tmp_path)
    kinds = [Type.Q8_0, Type.Q4_K, Type.Q5_1, Type.BF16, Type.Q6_K, Type.F16, Type.Q4_0]
    set_maker_state(model, write_gguf(file, maker_state(model), kinds))
    assert_holds(dqc.load(file, config=tmp_path, dtype="float32"), model.state_dict(), **EXACT)
    notes = json.loads(dqc_command("inspect", file, "--config", tmp_path, "--json").stdout)["notes"]
    assert any("dequantized" in note and "GGUF Q4_K" in note for note in notes)
    for length in (10, 2_000, file.stat().st_size - 100):
        (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:length])
        with pytest.raises(dqc.DqcError, match="cut short"):
            dqc.load(tmp_path / "cut.gguf", config=tmp_path)


def test_compare_scores_any_such_file(tmp_path):
    pipe = toy()
    state = maker_state(pipe.transformer)
    write_gguf(tmp_path / "q8.gguf", state, [Type.Q8_0])
    write(tmp_path / "e5m2.safetensors", {name: tensor.to(E5M2) for name, tensor in state.items()})
    write(tmp_path / "t5.safetensors", scaled_fp8(pipe.text_encoder_2.state_dict(), "Dense")[0])
    files = [tmp_path / name for name in ("q8.gguf", "e5m2.safetensors", "t5.safetensors")]
    report = dqc.compare(TOY_FLUX, files, ["a red circle"], dtype="float32", probes=0, local_files_only=True, **QUICK)
    q8, e5m2, t5 = (candidate.psnr.mean for candidate in report.candidates)
    assert 10 < e5m2 < q8 < 90
    assert 30 < t5 < 90


def test_compare_refuses_a_file_whose_host_would_compute_it_worse(tmp_path):
    stored, _ = scaled_fp8(maker_state(toy().transformer), "qkv", dtype=E5M2)
    file = write(tmp_path / "e5m2.safetensors", stored | {"scaled_fp8": torch.zeros(0)})
    with pytest.raises(dqc.DqcError, match=r"E5M2 with scales.* would flatter it"):
        dqc.compare(TOY_FLUX, [file], ["a red circle"], **QUICK)


def test_a_buffer_may_be_absent_only_if_the_model_computes_it(tmp_path):
    model = FAMILIES["SD3"].build()
    model.save_config(tmp_path)
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "pos_embed.pos_embed"}
    assert_holds(load(tmp_path, state), model.state_dict(), **EXACT)
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=2, layers_per_block=1)
    vae.save_config(tmp_path)
    with pytest.raises(dqc.DqcError, match=r"lacks bn\.running_var"):
        load(tmp_path, {name: tensor for name, tensor in vae.state_dict().items() if name != "bn.running_var"})


def test_a_file_opens_as_a_given_class(tmp_path, wan):
    source = open_source(
        write(tmp_path / "wan.sft", maker_state(wan)), HubOptions(config=tmp_path), model_class=type(wan)
    )
    assert source.models[""].tensors.keys() == wan.state_dict().keys()


STEPS = {
    "swap halves": lambda t: torch.cat(t.chunk(2)[::-1]),
    "drop a row": lambda t: t[1:].clone().detach() if len(t) > 2 else t,
    "transpose": lambda t: t.T.contiguous(),
    "strided": lambda t: t[:, ::2],
    "join columns": lambda t: torch.cat([t, t + 1], dim=1),
    "reshape": lambda t: t.reshape(t.shape[1], -1),
    "kernel": lambda t: t[..., None, None][:, :, 0, 0],
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=5), st.floats(0, 1))
@example(["strided", "drop a row", "strided"], 0.4)
def test_a_traced_converter_gives_what_it_gives_on_real_tensors(tmp_path, steps, place):
    def convert(state):
        tensor = state["a"]
        for step in steps:
            tensor = STEPS[step](tensor)
        state.pop("dropped")
        return {"b": tensor}

    state = {"a": torch.arange(48.0).view(6, 8), "dropped": torch.ones(1), "overlooked": torch.ones(1)}
    tensors, overlooked = trace(convert, {name: HeldTensor.of(tmp_path, tensor) for name, tensor in state.items()})
    expected = convert(state)["b"]
    cut = int(place * expected.numel())
    assert tensors["b"].shape == expected.shape
    assert torch.equal(
        torch.cat([tensors["b"].read(0, cut), tensors["b"].read(cut, expected.numel())]), expected.flatten()
    )
    assert overlooked == ["overlooked"]


def test_a_converter_that_works_in_place_is_refused(tmp_path):
    with pytest.raises(ValueError, match="in place"):
        trace(lambda state: {"b": state["a"].mul_(2)}, {"a": HeldTensor.of(tmp_path, torch.ones(2))})
