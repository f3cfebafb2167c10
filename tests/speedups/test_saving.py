"""Quantized attention and the step cache, saved with a checkpoint."""

import json

import pytest
import torch

import dqc
from dqc.checkpoint.layout import FORMAT_VERSION
from dqc.speedups import states_of
from dqc.tools.demo import TOY_FLUX
from tests.support.cli import dqc_command
from tests.support.models import paint, toy

RECIPE = {"method": "none", "attention": "fp8", "step_cache": [0, 1, -1], "ignore": ["single_*.0.attn"]}
FLAGS = "--attention", "fp8", "--step-cache", "0,1,-1", "--ignore", "single_*.0.attn"


def version(folder):
    files = (folder / "dqc_manifest.json", folder / "transformer" / "config.json")
    manifest, config = (json.loads(path.read_text()) for path in files)
    return {manifest["format_version"], config["quantization_config"]["format_version"]}


@pytest.mark.parametrize("method", ["none", "int8"])
def test_every_route_gives_the_same_picture_and_the_present_format(method, tmp_path):
    recipe, live = RECIPE | {"method": method}, toy()
    dqc.quantize(live, recipe)
    dqc.save(live, tmp_path / "saved")
    assert dqc_command("quantize", TOY_FLUX, "-m", method, *FLAGS, "-o", tmp_path / "written").exit_code == 0
    expected = paint(live, steps=5)
    for pipe in (toy(recipe), dqc.load(tmp_path / "saved"), dqc.load(tmp_path / "written")):
        assert states_of(pipe.transformer) == states_of(live.transformer)
        assert torch.equal(paint(pipe, steps=5), expected)
    assert version(tmp_path / "saved") == version(tmp_path / "written") == {FORMAT_VERSION}
    assert dqc.plan_of(live).step_cache == {"transformer": (0, 1, -1)}


def test_a_later_recipe_changes_only_what_it_names(tmp_path):
    dqc.save(toy(RECIPE), tmp_path / "first")
    pipe = dqc.load(tmp_path / "first", {"method": "int8", "attention": "none"})
    assert states_of(pipe.transformer) == {"step_cache": (0, 1, -1)}
    dqc.quantize(pipe, {"method": "none", "step_cache": "none"})
    assert torch.equal(paint(pipe, steps=4), paint(toy("int8"), steps=4))


def test_a_text_encoder_keeps_its_attention_and_a_weight_cache_mixes_nothing_up(tmp_path):
    recipe = {"method": "int8", "components": {"text_encoder": {"method": "none", "attention": "int8"}}}
    dqc.save(toy(recipe), tmp_path / "saved")
    assert set(states_of(dqc.load(tmp_path / "saved").text_encoder)["attention"].values()) == {"int8"}
    for share in (0.5, None):
        pipe = toy({"method": "int8", "step_cache": share}, cache=tmp_path / "cache")
        assert states_of(pipe.transformer).get("step_cache") == share


@pytest.mark.parametrize("flags", [FLAGS[:2], FLAGS[2:4]])
def test_another_tools_layout_says_that_it_cannot_hold_them(flags, tmp_path):
    result = dqc_command("quantize", TOY_FLUX, "-m", "fp8", *flags, "--format", "vllm-omni", "-o", tmp_path / "out")
    assert (result.exit_code, flags[0][2:].replace("-", "_") in result.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
