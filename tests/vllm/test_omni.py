"""Omni's own FLUX, config factory and loaders, on dqc's plugin and on dqc's exports."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import dqc
import tests.support.vllm_on_cpu  # noqa: F401
from dqc.loading.file_to_file import quantize_files
from dqc.models.classes import default_dtype
from dqc.tools.demo import TOY_FLUX
from tests.support.exports import EXPORTS, export
from tests.support.families import FAMILIES
from tests.support.manual import run_page
from tests.support.models import CALIBRATION, EVERY_TECHNIQUE, relative_error

pytestmark = pytest.mark.usefixtures("omni")
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def stored_config(folder):
    return json.loads((folder / "transformer" / "config.json").read_text())


def omni_flux(folder, quantization, dtype=torch.float32):
    from vllm.model_executor.model_loader.utils import configure_quant_config
    from vllm_omni.diffusion.data import DiffusionParallelConfig, TransformerConfig
    from vllm_omni.diffusion.models.flux.flux_transformer import FluxTransformer2DModel
    from vllm_omni.quantization import build_quant_config

    keys = {key: value for key, value in stored_config(folder).items() if key[0] != "_"}
    parsed = TransformerConfig.from_dict(keys)
    config = build_quant_config(quantization) if quantization else parsed.quant_config
    configure_quant_config(config, FluxTransformer2DModel)
    keys.pop("quantization_config", None)
    options = SimpleNamespace(tf_model_config=parsed, parallel_config=DiffusionParallelConfig())
    with default_dtype(dtype):
        return FluxTransformer2DModel(options, quant_config=config, **keys)


def loaded(folder, quantization=None):
    model = omni_flux(folder, quantization)
    expected = {name for name, p in model.named_parameters() if not getattr(p, "is_checkpoint_optional", False)}
    assert expected <= model.load_weights(load_file(folder / WEIGHTS).items())
    for layer in model.modules():
        if hasattr(layer, "dqc"):
            layer.quant_method.process_weights_after_loading(layer)
        elif hasattr(layer, "quant_method"):
            layer.cpu_linear = torch.nn.functional.linear
    return model


def run(block):
    generator = torch.Generator().manual_seed(0)
    image, text, time = (torch.randn(shape, generator=generator) for shape in ((2, 16, 128), (2, 5, 128), (2, 128)))
    return torch.cat(block(image, text, time), 1) - torch.cat([text, image], 1)


def assert_alike(theirs, ours, blocks):
    dense = dqc.load(TOY_FLUX, dtype="float32").transformer
    for name in blocks:
        result, expected, unquantized = (run(model.get_submodule(name)) for model in (theirs, ours, dense))
        # A last bit in an input can tip a rounding, so they agree far better than quantizing does, but not exactly.
        assert relative_error(result, expected) < 0.1 * relative_error(expected, unquantized), name


@pytest.mark.parametrize("recipe", ["int8", "mxfp8", {"method": "mxfp4", "overrides": {"*.proj_out": "fp8"}}], ids=str)
def test_a_block_quantized_as_it_loads_matches_diffusers(recipe):
    # Outside its loader, Omni gives a recipe no say over the modulation.
    keys = {"ignore": ["*.norm.linear"]}
    ours = dqc.load(TOY_FLUX, dqc.Recipe.of(recipe).to_dict() | keys, dtype="float32").transformer
    assert_alike(loaded(TOY_FLUX, {"method": "dqc", "recipe": recipe}), ours, ["single_transformer_blocks.1"])


@pytest.mark.parametrize(
    "recipe", ["int8", {"method": "nvfp4", **EVERY_TECHNIQUE, "calibration": CALIBRATION}], ids=["int8", "calibrated"]
)
def test_a_dqc_checkpoint_is_recognized_and_both_kinds_of_block_match(recipe, tmp_path):
    quantize_files(TOY_FLUX, dqc.Recipe.of(recipe), tmp_path / "out")
    ours = dqc.load(tmp_path / "out", dtype="float32").transformer
    assert_alike(loaded(tmp_path / "out"), ours, ["transformer_blocks.0", "single_transformer_blocks.1"])


def test_each_denoiser_gets_its_own_checkpoints_config(tmp_path):
    from vllm_omni.quantization.factory import resolve_quant_config_from_disk

    config = None
    for method in ("int8", "fp8"):
        quantize_files(TOY_FLUX, dqc.Recipe.of(method), tmp_path / method)
        config = resolve_quant_config_from_disk(config, stored_config(tmp_path / method)["quantization_config"])
        assert {spec.method for spec in config.layers.values()} == {method}


@pytest.mark.parametrize("case", [case for case in EXPORTS if not case.startswith("compressed")])
def test_stock_omni_takes_every_tensor_of_an_export(case, tmp_path, monkeypatch):
    """Its parsers, parameters and loaders are real. Its kernels need a GPU or an NPU, and are not built."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.quantization import fp8, modelopt
    from vllm_omni.platforms import current_omni_platform
    from vllm_omni.quantization import int8_config

    monkeypatch.setattr(get_current_vllm_config(), "model_config", SimpleNamespace(dtype=torch.bfloat16))
    for module in (fp8, modelopt, int8_config):
        for name in (name for name in vars(module) if name.startswith("init_") and name.endswith("_kernel")):
            monkeypatch.setattr(module, name, lambda *arguments, **keys: SimpleNamespace(input_quant_key=lambda: None))
    if "mxfp" in case or "int8" in case:
        monkeypatch.setattr(type(current_omni_platform), "is_npu", lambda self: True)
    export(case, tmp_path / "out")
    model, stored = omni_flux(tmp_path / "out", None, torch.bfloat16), load_file(tmp_path / "out" / WEIGHTS)
    expected = {name for name, p in model.named_parameters() if not getattr(p, "is_checkpoint_optional", False)}
    if "weight-only" in case:  # vLLM registers these for older checkpoints' sake, and then drops them.
        expected = {name for name in expected if not name.endswith("input_scale")}
    assert expected <= model.load_weights(stored.items())
    block, prefix = model.single_transformer_blocks[2], "single_transformer_blocks.2"
    assert stored[f"{prefix}.proj_out.weight"].itemsize == 1
    for field, parameter in block.proj_out.named_parameters():
        if (name := f"{prefix}.proj_out.{field}") in stored:
            assert torch.equal(parameter.data.float().flatten(), stored[name].float().flatten())
    fused = torch.cat([stored[f"{prefix}.attn.to_{part}.weight"].float() for part in "qkv"])
    assert torch.equal(block.attn.to_qkv.weight.data.float(), fused)
    if "nvfp4" in case:  # vLLM keeps the largest of the three, and does not requantize.
        assert block.attn.to_qkv.weight_scale_2.unique().numel() == 1


@pytest.mark.parametrize("recipe", [{"method": "fp8"}, {"method": "nvfp4", "activations": "none"}], ids=str)
def test_omnis_wan_pipeline_accepts_a_modelopt_config_on_its_second_reading(recipe, tmp_path):
    from vllm_omni.diffusion.data import TransformerConfig
    from vllm_omni.quantization.factory import resolve_quant_config_from_disk

    FAMILIES["Wan 2.1"].build().save_pretrained(tmp_path / "wan")
    quantize_files(tmp_path / "wan", dqc.Recipe.of(recipe), tmp_path / "transformer", layout="modelopt")
    active = TransformerConfig.from_dict(config := stored_config(tmp_path)).quant_config
    assert resolve_quant_config_from_disk(active, config["quantization_config"]) is active


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    assert run_page("docs/vllm.md", tmp_path, monkeypatch)
