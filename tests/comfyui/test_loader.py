"""The loader in real ComfyUI, under KSampler, beside diffusers' model from `dqc.load`."""

from importlib import import_module

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint.foreign.comfy_models import comfy_tensors
from dqc.errors import DqcError
from dqc.io.documents import yaml_text
from dqc.layers.folded import folded_layers
from dqc.loading.file_to_file import quantize_files
from dqc.quant_methods import METHODS
from tests.support import comfyui
from tests.support.comfyui_nodes import FAMILIES, load, load_stock, noise, sample, sample_with_diffusers, write_original
from tests.support.models import relative_error
from tests.support.newer_families import build

pytestmark = comfyui.needs_comfyui
FLUX = FAMILIES["flux"]
# The two programs' FP32 differs in its last bits.
ROUNDING = 2e-5


def assert_as_dqc_load(patcher, model, name, models):
    """A last bit can move an activation to the next code, so each layer is also compared on one and the same input."""
    family, original, calls = FAMILIES[name], dqc.load(models / name), []
    for layer in patcher.model.packed_layers.values():
        layer.register_forward_hook(
            lambda layer, inputs, output: calls.append((layer, inputs[0].clone(), output.clone()))
        )
    expected = sample_with_diffusers(model, patcher, family)
    gap = relative_error(sample(patcher, family), expected)
    error = relative_error(expected, sample_with_diffusers(original, patcher, family))
    rounds_inputs = any(row.spec and row.spec.activations for row in dqc.plan_of(model))
    assert bool(folded_layers(model)) == (name == "qwen")
    assert error > 10 * ROUNDING
    assert gap < (2**0.5 * error if rounds_inputs else ROUNDING)

    tensors, worst = comfy_tensors(original), 0
    assert {layer for layer, _, _ in calls} == set(patcher.model.packed_layers.values())
    for layer, x, output in calls:
        parts = tensors[layer.key.removeprefix("diffusion_model.")]
        outputs = [model.get_submodule(part.removesuffix(".weight"))(x)[..., start:stop] for part, start, stop in parts]
        worst = max(worst, relative_error(output, torch.cat(outputs, -1)))
    assert worst < 1e-6


@pytest.mark.parametrize("recipe", ["", "activations: none"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_is_quantized_as_dqc_load_does(name, recipe, models):
    model = dqc.load(models / name, {"method": "int8"} | ({"activations": "none"} if recipe else {}))
    assert_as_dqc_load(load(f"{name}.safetensors", "int8", recipe), model, name, models)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs(method, models):
    recipe = {"method": method, "include": ["*.attn.to_[qkv]", "*.norm1.linear", "*.proj_mlp"]}
    assert_as_dqc_load(
        load("flux.safetensors", recipe=yaml_text(recipe)), dqc.load(models / "flux", recipe), "flux", models
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_trellis_checkpoint_computes_what_it_does_in_diffusers(name, models):
    quantize_files(models / name, dqc.Recipe(method="w4a8", activations="none"), models / f"{name}-w4")
    patcher, model = load(f"{name}-w4"), dqc.load(models / f"{name}-w4")
    assert_as_dqc_load(patcher, model, name, models)
    assert patcher.model_size() < 1.05 * dqc.plan_of(model).bytes


def test_a_tuned_recipe_may_treat_the_parts_of_a_fused_layer_differently(models):
    keys = {"ignore": ["*.to_k"], "overrides": {"*.to_v": "nvfp4", "norm_out.linear": "mxfp8"}, "activations": "none"}
    qualified = keys | {"ignore": ["transformer.*.to_k"]}
    model = dqc.load(models / "flux", keys | {"method": "int8"})
    assert_as_dqc_load(load("flux.safetensors", "int8", yaml_text(qualified)), model, "flux", models)


def test_wide_steps_follow_the_sampler(models):
    every_step = {"method": "mxfp4", "wide_steps": [0, 1, 2, 3]}
    weight_only = sample(load("flux.safetensors", "mxfp4", "activations: none"), FLUX)
    assert torch.equal(sample(load("flux.safetensors", recipe=yaml_text(every_step)), FLUX), weight_only)
    patcher, widths = load("flux.safetensors", "mxfp4", "wide_steps: {first: 1, last: 1}"), []
    policy = import_module("dqc.layers.step_policy").current
    patcher.model.diffusion_model.img_in.register_forward_hook(lambda *_: widths.append(policy.wide))
    for sampler in ("euler", "euler_ancestral"):
        sample(patcher, FLUX, sampler=sampler, guidance=1)
    assert widths == [True, False, False, True] * 2


def test_an_export_for_comfyui_loads_with_its_codes(models):
    quantize_files(models / "flux", dqc.Recipe.of("fp8"), models / "export.safetensors", layout="comfyui")
    patcher = load("export.safetensors")
    assert patcher.model.packed_layers
    assert relative_error(sample(patcher, FLUX), sample(load_stock("export.safetensors"), FLUX)) < ROUNDING


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_folded_model_runs_in_16_bits(dtype, models, monkeypatch):
    family, arguments = FAMILIES["qwen"], import_module("comfy.cli_args").args
    expected = sample(load("qwen.safetensors", "int8"), family)
    monkeypatch.setattr(arguments, "fp32_unet", False)
    monkeypatch.setattr(arguments, f"{dtype}_unet", True)
    patcher = load("qwen.safetensors", "int8")
    patcher.set_model_compute_dtype(torch.bfloat16 if dtype == "bf16" else torch.float16)
    assert 0 < relative_error(sample(patcher, family), expected) < 0.05


def test_minimax_h3_loads_whole_and_pruned(models, tmp_path):
    def output_of(patcher):
        inputs = [noise(1, 24, 2, 4, 4), noise(1, 32, 2, 3)], torch.tensor([750.0]), noise(1, 7, 64)
        return comfyui.run_denoiser(patcher, lambda model: model(*inputs)[0])

    (model := build("MiniMax-H3", time_embed_dim=512)).save_pretrained(tmp_path)
    whole = write_original(model, models / "h3.safetensors").name
    patcher = load(whole, "int8")
    assert any(layer.packing.is_folded for layer in patcher.model.packed_layers.values())
    assert relative_error(output_of(patcher), output_of(load_stock(whole))) < 0.01

    quantize_files(tmp_path, dqc.Recipe.of("fp8"), pruned := models / "h3-pruned.safetensors", layout="comfyui")
    assert "adaln_t_table" in load_file(pruned)
    assert relative_error(output_of(load(pruned.name)), output_of(load_stock(pruned.name))) < ROUNDING


def test_a_family_with_no_known_shapes_takes_its_config_from_a_folder(models, monkeypatch):
    monkeypatch.setattr("dqc.integrations.comfyui.configs._FAMILIES", {})
    expected = sample(load("flux", "int8"), FLUX)
    assert torch.equal(sample(load("flux.safetensors", "int8", config=str(models / "flux")), FLUX), expected)


def test_a_merge_reads_the_quantized_weights(models):
    patcher, merged = load("flux.safetensors", "int8", "activations: none"), load_stock("flux.safetensors").clone()
    for key, patches in patcher.get_key_patches("diffusion_model.").items():
        merged.add_patches({key: patches}, 1.0, 0.0)
    assert relative_error(sample(merged, FLUX), sample(patcher, FLUX)) < ROUNDING


def test_what_cannot_be_applied_is_refused(models):
    for recipe, message in (
        ("gptq: true", "cannot calibrate"),
        ("components: {vae: int8}", "cannot apply `components`"),
    ):
        with pytest.raises(DqcError, match=message):
            load("flux.safetensors", "int8", recipe)
    with pytest.raises(DqcError, match="There is no"):
        load("../flux.safetensors", "int8")
    with pytest.raises(DqcError, match="cannot save"):
        load("flux.safetensors", "int8").state_dict_for_saving()


def test_a_model_that_comfyui_would_misread_is_refused(models):
    heads = {"attention_head_dim": 64, "num_attention_heads": 2, "axes_dims_rope": (16, 24, 24)}
    diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **heads).save_pretrained(models / "narrow")
    with pytest.raises(DqcError, match="sizes are not the published ones"):
        load("narrow", "int8")
    save_file(load_file(models / "flux.safetensors") | {"extra.weight": torch.ones(2)}, models / "extra.safetensors")
    with pytest.raises(DqcError, match=r"extra\.weight"):
        load("extra.safetensors", "int8")
