"""`dqc inspect --against` on dqc's own checkpoints. Faults are planted with the safetensors library."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.loading.file_to_file import quantize_files
from dqc.quant_methods import METHODS
from dqc.tools.demo import TOY_FLUX
from tests.support import loras, mixtures
from tests.support.audit import assert_sound, audited, findings
from tests.support.cli import dqc_command
from tests.support.folding import foldable
from tests.support.models import CALIBRATION, relative_error

BASE, WEIGHTS = TOY_FLUX / "transformer", "diffusion_pytorch_model.safetensors"
LAYER = "transformer_blocks.0.ff.net.0.proj"
CALIBRATED = {"smoothing": True, "low_rank": 8, "gptq": True, "calibration": CALIBRATION | {"steps": 2}}


def written(recipe, out, source=BASE, **options):
    quantize_files(source, dqc.Recipe.of(recipe), out, **options)
    return out


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return written({"method": "int8", "overrides": {"*.to_q": "nvfp4"}}, tmp_path_factory.mktemp("sound") / "int8")


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def change_tensor(folder, name, change):
    state = load_file(folder / WEIGHTS)
    save_file({key: value.clone() for key, value in (state | {name: change(state[name])}).items()}, folder / WEIGHTS)


def restate_rotation(folder, group):
    config = json.loads((folder / "config.json").read_text())
    for side in ("weights", "activations"):
        config["quantization_config"]["layers"][LAYER][side]["rotation"] = group
    (folder / "config.json").write_text(json.dumps(config))


def test_the_error_is_that_of_the_loaded_weight(sound):
    result, original = audited(sound, BASE), load_file(BASE / WEIGHTS)
    assert_sound(result, 0.99, 1.05)
    layers = {layer.name: layer for layer in result.layers}
    weight = dqc.load(sound).get_submodule(LAYER).dequantize(torch.float32)
    assert layers[LAYER].error == pytest.approx(relative_error(weight, original[f"{LAYER}.weight"]), rel=1e-3)
    assert layers.keys() == {name.removesuffix(".weight") for name in original}


def test_a_lost_rotation_exits_1_and_is_named(folder):
    restate_rotation(folder, 0)
    result = dqc_command("inspect", folder, "--against", TOY_FLUX)
    assert result.exit_code == 1
    (row,) = [line for line in result.stdout.splitlines() if "lost rotation" in line]
    assert f"transformer.{LAYER} " in row
    assert "groups of 64" in row


def times(factor, rows=slice(None)):
    def change(values):
        values[rows] *= factor
        return values

    return change


FAULTS = {
    "twice the scale": (f"{LAYER}.weight_scale", times(2), "scale", "2 times"),
    "3% off": (f"{LAYER}.weight_scale", times(1.03), "scale", "1.03 times"),
    "one row's scale": (f"{LAYER}.weight_scale", times(1.1, 300), "scale", "a row's values are 1.1"),
    "shifted scales": (f"{LAYER}.weight_scale", lambda scales: scales.roll(1), "scale", "its rows"),
    "zero": (f"{LAYER}.weight_scale", times(0), "scale", "zeros"),
    "NaN": (f"{LAYER}.weight_scale", times(torch.nan, 3), "not finite", "NaN"),
    "tensor scale": ("transformer_blocks.0.attn.to_q.weight_scale_2", lambda scale: scale * 6, "scale", "times"),
    "block scales": ("transformer_blocks.0.attn.to_q.weight_scale", lambda s: s.T.reshape(s.shape), "scale", "blocks"),
    "codes": (f"{LAYER}.weight", lambda codes: codes.flip(0), "unrelated", "other weights"),
    "bias": (f"{LAYER}.bias", lambda bias: bias.flip(0), "unrelated", "other weights"),
}


@pytest.mark.parametrize("fault", [pytest.param(name, marks=pytest.mark.slow) for name in FAULTS])
def test_a_planted_fault_is_the_only_finding(folder, fault):
    tensor, change, cause, words = FAULTS[fault]
    change_tensor(folder, tensor, change)
    ((name, finding),) = findings(audited(folder, BASE)).items()
    assert tensor.startswith(name)
    assert finding.cause == cause
    assert words in finding.text


@pytest.mark.slow
@pytest.mark.parametrize(("codes", "stated", "words"), [(0, 64, "codes do not have"), (16, 64, "groups of 16")])
def test_another_rotation_than_the_codes_have(tmp_path, codes, stated, words):
    restate_rotation(written({"method": "int8", "rotation": codes, "include": LAYER}, tmp_path / "out"), stated)
    ((name, finding),) = findings(audited(tmp_path / "out", BASE)).items()
    assert (name, finding.cause) == (LAYER, "rotation")
    assert words in finding.text


@pytest.mark.slow
@pytest.mark.parametrize(("method", "size"), [("int8", 0.015), ("fp8", 0.05), ("w4a8", 0.15), ("none", 0.01)])
def test_a_hidden_merge_is_told_from_a_fine_tune(tmp_path, method, size):
    source, tuned = shutil.copytree(BASE, tmp_path / "source"), "transformer_blocks.0.ff.net.2"

    def plus(change):
        return lambda weight: (weight + change * (size * weight.float().norm() / change.norm())).to(weight.dtype)

    change_tensor(source, f"{LAYER}.weight", plus(torch.randn(512, 4) @ torch.randn(4, 128)))
    change_tensor(source, f"{tuned}.weight", plus(torch.randn(128, 512)))
    out = source if method == "none" else written({"method": method, "include": "*.0.ff.*"}, tmp_path / "out", source)
    found = findings(audited(out, BASE))
    assert {name: finding.cause for name, finding in found.items()} == {LAYER: "merge", tuned: "unknown"}
    assert found[LAYER].text[-1] in "34"


@pytest.mark.slow
def test_a_recorded_lora_is_no_fault_and_can_be_checked(tmp_path):
    lora = loras.write_lora(tmp_path, 1)
    out = written("int8", tmp_path / "out", TOY_FLUX, lora=f"{lora}:0.5")
    unchecked = audited(out, TOY_FLUX)
    assert unchecked.passed
    assert any(layer.is_excused for layer in unchecked.layers)
    assert f"--lora {lora.name}:0.5" in unchecked.notes[0]
    checked = audited(out, TOY_FLUX, f"{lora}:0.5")
    assert_sound(checked)
    assert not any(layer.finding for layer in checked.layers)
    assert not audited(out, TOY_FLUX, f"{lora}:1").passed
    restate_rotation(out / "transformer", 0)
    assert list(findings(audited(out, TOY_FLUX))) == [f"transformer.{LAYER}"]
    (out / "dqc_manifest.json").unlink()
    assert "merge" in {finding.cause for finding in findings(audited(out, TOY_FLUX)).values()}


@pytest.mark.slow
def test_every_method_and_component_is_sound(tmp_path):
    layers = [f"single_transformer_blocks.{n}.attn.to_{letter}" for n in range(3) for letter in "qkv"]
    components = {"vae": {"method": "int8"}, "text_encoder_2": {"method": "mxfp8"}}
    recipe = {"method": "fp8", "overrides": dict(zip(layers, METHODS, strict=True)), "components": components}
    result = audited(written(recipe, tmp_path / "out", TOY_FLUX), TOY_FLUX)
    assert_sound(result, 0.95, 1.05)
    assert {layer.format.split()[0] for layer in result.layers} >= METHODS.keys()
    assert any(layer.name.startswith("vae.") and layer.format.startswith("int8") for layer in result.layers)


@pytest.mark.slow
def test_a_folded_layer_is_checked_on_its_basis(tmp_path):
    foldable("Qwen-Image").save_pretrained(base := tmp_path / "base")
    result = audited(out := written("int8", tmp_path / "out", base), base)
    assert_sound(result)
    folded = next(layer.name for layer in result.layers if layer.format == "folded")
    change_tensor(out, f"{folded}.weight_folded", times(0.5))
    ((name, finding),) = findings(audited(out, base)).items()
    assert (name, finding.cause) == (folded, "scale")


@pytest.mark.slow
def test_grouped_experts_are_sound(tmp_path):
    mixtures.nucleus().save_pretrained(tmp_path / "base")
    result = audited(written("int8", tmp_path / "out", tmp_path / "base"), tmp_path / "base")
    assert_sound(result)
    assert any("experts" in layer.name and layer.format == "int8" for layer in result.layers)


@pytest.mark.slow
def test_calibrated_layers_are_sound_until_their_smoothing_is_lost(tmp_path):
    recipe = {"method": "mxfp4", "include": "transformer_blocks.0.*", **CALIBRATED}
    out = written(recipe, tmp_path / "out", TOY_FLUX) / "transformer"
    result = audited(out, BASE)
    assert_sound(result, 1, 2)
    smoothed = next(layer.name for layer in result.layers if "smoothed" in layer.format)
    change_tensor(out, f"{smoothed}.mul_scale", lambda scale: scale * torch.rand_like(scale).mul(2).add(0.5))
    ((name, finding),) = findings(audited(out, BASE)).items()
    assert (name, finding.cause) == (smoothed, "scale")


OPTIONS = [
    *({"method": method} for method in METHODS),
    {"method": "int8", "rotation": False},
    {"method": "w4a8", "rotation": False},
    {"method": "fp8", "granularity": "tensor"},
    {"method": "fp8", "granularity": "block"},
    {"method": "mxfp8", "scale_rounding": "floor"},
    {"method": "mxfp4", "dual_scale": True, "rotation": True},
]


@pytest.mark.sweep
@pytest.mark.parametrize("calibration", [{}, CALIBRATED], ids=["plain", "calibrated"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_no_recipe_raises_a_false_alarm(tmp_path, options, calibration):
    assert_sound(audited(written(options | calibration, tmp_path / "out", TOY_FLUX), TOY_FLUX), 0.9, 2)


def test_what_cannot_be_judged_is_refused(sound, tmp_path):
    config = diffusers.FluxTransformer2DModel.load_config(BASE)
    diffusers.FluxTransformer2DModel.from_config(config, num_single_layers=0).save_pretrained(tmp_path)
    for file, base, message in (
        (BASE, sound, "is quantized too"),
        (BASE, TOY_FLUX, "the same files"),
        (sound, tmp_path, "not a version of that base"),
        (tmp_path, BASE, "it lacks single_transformer_blocks"),
    ):
        with pytest.raises(dqc.DqcError, match=message):
            audited(file, base)
