"""Other tools' layouts, out and in again. tests/vllm holds them against their real readers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import dqc
from dqc.checkpoint.foreign.layouts import layout_named
from dqc.checkpoint.source import Source
from dqc.loading.file_to_file import quantize_files
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.exports import EXPORTS, export
from tests.support.models import CALIBRATION, QUICK, paint, relative_error
from tests.support.tiers import slow_but

CPU = torch.device("cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"
LAYER = "single_transformer_blocks.0.proj_mlp"
ONE_FOR_EACH_LAYOUT = ["vllm-omni int8", "modelopt fp8-static", "compressed-tensors mixed"]


@pytest.mark.parametrize("case", slow_but(ONE_FOR_EACH_LAYOUT, EXPORTS))
def test_an_export_opens_as_the_model_that_was_planned(case, tmp_path, monkeypatch):
    monkeypatch.setattr("dqc.layers.weight_pieces.CPU_PIECE", 20_000)
    export(case, tmp_path / "out")
    recipe = dqc.Recipe.of(EXPORTS[case] | {"calibration": CALIBRATION | {"steps": 2}})
    load_plan = LoadPlan.of(Source.open(TOY_FLUX), recipe, layout=layout_named(case.split()[0], recipe))
    planned, opened = load_into_memory(load_plan, CPU, ()), dqc.load(tmp_path / "out")
    for ours, theirs in zip(dqc.plan_of(planned), dqc.plan_of(opened), strict=True):
        assert theirs.method == ours.method
        layers = [pipe.transformer.get_submodule(ours.name) for pipe in (planned, opened)]
        # A reciprocal moves a last bit of nvfp4's scales.
        torch.testing.assert_close(*(layer.weight.float() for layer in layers), rtol=0.01 * ("nvfp4" in case), atol=0)
        if hasattr(layers[0], "input_scale"):
            torch.testing.assert_close(*(layer.fields["input_scale"] for layer in layers), rtol=1e-6, atol=0)
    # That bit rounds some 4-bit activations the other way, so single pixels can differ by chance.
    assert relative_error(paint(opened), paint(planned)) <= 0.04 * ("nvfp4" in case)


def test_the_plan_shows_what_a_layout_switched_off():
    def whys(method, layout):
        result = dqc_command("quantize", TOY_FLUX, "-m", method, "--format", layout, "--dry-run", "--json")
        return " ".join(row["why"] for row in json.loads(result.stdout)["layers"])

    assert "no rotation" in whys("int8", "compressed-tensors")
    assert "vLLM-Omni keeps it dense" in whys("int8", "vllm-omni")
    assert "one scale a tensor" in whys("fp8", "vllm-omni")
    assert "static activations" in whys("nvfp4", "modelopt")


@pytest.mark.parametrize(
    ("layout", "recipe", "message"),
    [
        ("vllm-omni", {"method": "int8", "rotation": True}, "cannot hold int8 rotated"),
        ("vllm-omni", {"method": "fp8", "granularity": "channel"}, "cannot hold fp8,"),
        ("vllm-omni", {"method": "int8", "overrides": {"*.proj_out": "mxfp8"}}, "in one model"),
        ("vllm-omni", {"method": "int8", "ignore": "*.to_k"}, "fuses them"),
        ("modelopt", {"method": "mxfp4"}, "It holds: fp8"),
        ("compressed-tensors", {"method": "mxfp4", "low_rank": 8}, "rank-8"),
        ("compressed-tensors", {"method": "fp8", "components": {"text_encoder": "fp8"}}, "text_encoder"),
        ("modelopt", {"method": "none"}, "with a method"),
        ("model-opt", {"method": "fp8"}, "Did you mean 'modelopt'"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(layout, recipe, message):
    with pytest.raises(dqc.DqcError, match=message):
        quantize_files(TOY_FLUX, dqc.Recipe.of(recipe), None, layout=layout)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("vllm-omni int8", lambda t, c: t.pop(f"{LAYER}.weight_scale"), "lacks the weight_scale"),
        ("modelopt nvfp4", lambda t, c: t.pop(f"{LAYER}.weight_scale_2"), "a scale is missing"),
        ("modelopt nvfp4", lambda t, c: t.pop(f"{LAYER}.input_scale"), "lacks the input_scale"),
        ("modelopt fp8", lambda t, c: c.update(quant_algo="INT4_AWQ"), "reads only"),
        ("modelopt fp8", lambda t, c: t.update({f"{LAYER}.weight_scale": torch.ones(7)}), "does not know that layout"),
        ("vllm-omni mxfp4", lambda t, c: t[f"{LAYER}.weight"].fill_(5), "should hold FP4 values"),
        ("compressed-tensors int8", lambda t, c: c.update(format="pack-quantized"), "the format pack-quantized"),
        (
            "compressed-tensors int8",
            lambda t, c: c["config_groups"]["group_0"]["weights"].update(symmetric=False),
            "zero points",
        ),
        ("compressed-tensors int8", lambda t, c: c.pop("config_groups"), "is damaged"),
    ],
)
def test_an_unknown_layout_or_a_missing_scale_is_an_error(case, change, message, tmp_path):
    export(case, tmp_path / "out")
    folder = tmp_path / "out" / "transformer"
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config["quantization_config"])
    save_file(tensors, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(dqc.DqcError, match=message):
        dqc.load(folder)


def test_compare_and_inspect_take_them(tmp_path):
    export("compressed-tensors int8", tmp_path / "out")
    candidates = [tmp_path / "out", {"method": "int8", "rotation": False}]
    theirs, ours = dqc.compare(
        TOY_FLUX, candidates, ["a red circle"], probes=1, local_files_only=True, **QUICK
    ).candidates
    assert theirs.psnr == ours.psnr
    assert "int8 unrotated" in dqc_command("inspect", tmp_path / "out", "--verify").stdout
