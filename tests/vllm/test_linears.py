import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dqc
from dqc.backends import BACKENDS, Problem, hardware
from tests.support.cli import python
from tests.support.models import EVERY_TECHNIQUE, RECIPES, SPECS, relative_error, structured_inputs
from tests.support.vllm_on_cpu import KINDS, Parts, config_of, served, vllm_layer

pytestmark = pytest.mark.usefixtures("vllm")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_on_one_rank_the_output_is_dqcs_own(kind, is_stored):
    x = structured_inputs(128, 9)[-1]["input"]
    calibrated = [{"method": "nvfp4", "static_activations": True, **EVERY_TECHNIQUE}] * is_stored
    for recipe in (*RECIPES.values(), *calibrated):
        layer, ours = served(kind, 128, recipe, is_stored)
        torch.testing.assert_close(layer(x), torch.cat(ours(x), -1), msg=str(recipe))


def test_on_two_ranks_the_error_is_no_worse(tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda rank: python("-m", "tests.support.tensor_parallel", tmp_path / "meet", rank), (0, 1))
        )
    for run in runs:
        assert run.returncode == 0, run.stderr[-3000:]
        results = [json.loads(line[7:]) for line in run.stdout.splitlines() if line.startswith("RESULT")]
        assert len(results) > 60
        # A share that is quantized by itself rounds differently, which is as often better as worse.
        assert [result for result in results if not result[1] <= result[2] * (1.01 if result[0][3] else 1.05)] == []


def test_no_dense_weight_is_ever_held_and_a_fused_tensor_loads_too():
    layer, dense, x = vllm_layer("qkv", 256, config_of(recipe="mxfp4")), Parts("qkv", 256), torch.randn(3, 256)
    size = sum(parameter.nbytes for parameter in layer.parameters())
    assert size < 0.6 * 512 * 256
    with pytest.raises(dqc.DqcError, match="has no weight for part 1"):
        layer.quant_method.process_weights_after_loading(layer)
    for field in ("weight", "bias"):
        parameter = getattr(layer, field)
        parameter.weight_loader(parameter, torch.cat([dense.get_parameter(f"{name}.{field}") for name in dense.names]))
    layer.quant_method.process_weights_after_loading(layer)
    dqc.quantize(dense, "mxfp4")
    torch.testing.assert_close(layer(x), torch.cat(dense(x), -1))
    assert sum(parameter.nbytes for parameter in layer.parameters()) == size


def test_patterns_follow_layers_into_their_fused_names(caplog):
    def method_of(kind, **keys):
        layer = vllm_layer(kind, 64, pickle.loads(pickle.dumps(config_of(method="mxfp4", **keys))))
        return layer.dqc[0].spec.method if hasattr(layer, "dqc") else None

    assert method_of("qkv", overrides={"*.to_[qkv]": "fp8"}) == "fp8"
    assert method_of("merged", ignore=["*.w1", "*.w3"]) is None
    assert method_of("row", ignore=["*.to_out.0"]) is None
    with pytest.raises(dqc.DqcError, match=r"to_v is int8, but the server fuses them"):
        method_of("qkv", overrides={"*.to_v": "int8"})


@pytest.mark.parametrize("keys", [{"recipe": "fp8"}, {"recipe": "fp8", "ignore": "*"}])
def test_codes_are_never_taken_for_weights(keys):
    layer = vllm_layer("column", 64, config_of(**keys))
    with pytest.raises(dqc.DqcError, match="quantized"):
        layer.weight.weight_loader(layer.weight, torch.zeros(256, 64, dtype=torch.int8))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs a recipe"),
        ({"recipe": "int8", "activations": "fp8"}, "cannot take fp8"),
        ({"recipe": "mxfp4", "gptq": True}, "cannot calibrate"),
        ({"recipe": "fp8", "components": {"vae": {"method": "int8", "gptq": True}}}, "cannot calibrate"),
        ({"recipe": "fp8", "components": {"text_encoder": "fp8"}}, "serve its checkpoint"),
        ({"recipe": "fp8", "backend": "cutlass"}, "vllm_cutlass"),
        ({"quant_method": "dqc", "format_version": 3}, "Upgrade dqc"),
    ],
)
def test_what_cannot_work_is_refused_as_the_config_is_built(keys, message):
    with pytest.raises(dqc.DqcError, match=message):
        config_of(**keys)


@pytest.mark.parametrize("keys", [{"wide_steps": [0]}, {"sparse_attention": 0.25}, {"components": {"vae": "int8"}}])
def test_a_language_model_refuses_what_needs_a_pipeline(keys, monkeypatch):
    config = config_of(recipe="int8", **keys)
    monkeypatch.setattr(config, "is_loader_extended", True)
    with pytest.raises(dqc.DqcError, match=f"{next(iter(keys))} is for vLLM-Omni's diffusion pipelines"):
        config.maybe_update_config("a language model")


@pytest.mark.parametrize("name", ["int8", "fp8", "fp8-tensor"])
def test_cutlass_is_offered_where_it_exists_and_called_as_vllm_asks(name, monkeypatch):
    import vllm._custom_ops  # noqa: F401

    def kernel(out, a, b, scale_a, scale_b, bias):
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        out.copy_(a.float() @ b.float() * scale_a * scale_b.view(1, -1) + bias)

    backend, spec = BACKENDS["vllm_cutlass"], SPECS[name]
    problem = Problem(spec, 32, 64, torch.float16, torch.device("cuda"))
    monkeypatch.setattr(hardware, "cuda_capability", lambda device: (9, 0))
    monkeypatch.setattr("dqc.backends.hardware.triton_version", lambda: "3.8.0")
    assert "vLLM with its kernels" in backend.refusal(problem)
    monkeypatch.setattr(torch.ops._C, "cutlass_scaled_mm", kernel, raising=False)
    assert backend.refusal(problem) is None
    monkeypatch.setattr(type(backend), "quantize", lambda self, x, scheme: scheme.quantize(x))
    operands = torch.randn(5, 64).half(), spec.activations, spec.weights.quantize(torch.randn(32, 64)), torch.randn(32)
    assert relative_error(backend.linear(*operands), BACKENDS["reference"].linear(*operands)) < 2e-3
