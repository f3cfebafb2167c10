import inspect
from typing import get_args

import pytest
import typer

import dqc
from dqc.checkpoint.foreign.layouts import LAYOUTS
from dqc.cli.main import app
from dqc.io.cache import Cache
from dqc.io.words import Network, Offload
from dqc.planning.recipe import METHOD_NAMES, Granularity, ScaleRounding
from dqc.speedups.attention import MODES
from dqc.tools.demo import TOY_FLUX
from dqc.tools.ranks import Ranks
from dqc.tools.runs.candidates import find_reference
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.runs.options import LoadingOptions, SamplingOptions
from tests.support.cli import dqc_command

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", ["compare", "tune"])
def test_options_are_flat_keywords_and_flags_with_one_default(name):
    keywords = inspect.signature(getattr(dqc, name)).parameters
    flags = {flag.name: flag.default for flag in COMMANDS[name].params}
    for keyword in ("max_lpips", "min_psnr", "lpips_size", "steps", "offload", "local_files_only"):
        assert keywords[keyword].default == flags[keyword]
    assert not {"gates", "metrics", "sampling", "loading"} & keywords.keys()
    with pytest.raises(TypeError, match="max_psnr"):
        getattr(dqc, name)(TOY_FLUX, "int8", max_psnr=1)


def test_words_are_read_in_any_case_and_a_slip_gets_a_hint():
    assert (Offload.parse(" Block"), Network.parse("VGG-16")) == ("block", "vgg")
    with pytest.raises(dqc.DqcError, match=r"Did you mean 'model'\? Choose from: auto, none, model, block"):
        Offload.parse("modl")


@pytest.mark.parametrize(
    ("command", "name", "words"),
    [
        ("quantize", "method", METHOD_NAMES),
        ("quantize", "layout", LAYOUTS),
        ("quantize", "granularity", get_args(Granularity)),
        ("quantize", "scale_rounding", get_args(ScaleRounding)),
        ("quantize", "attention", MODES),
        ("tune", "attention", MODES),
    ],
)
def test_help_lists_the_words_whose_tables_need_torch(command, name, words):
    (flag,) = (flag for flag in COMMANDS[command].params if flag.name == name)
    assert [word for word in words if word not in flag.help] == []


def test_a_references_key_outlasts_an_upgrade_of_dqc_but_not_of_diffusers(tmp_path, monkeypatch):
    model, conditions = find_reference(TOY_FLUX, ["a"], SamplingOptions(), LoadingOptions(), Ranks())
    run = ModelRun.prepare(model, conditions, Cache(tmp_path))
    before = run.key
    monkeypatch.setattr("dqc.__version__", "99")
    assert run.under().key == before
    monkeypatch.setattr("diffusers.__version__", "99")
    assert run.under().key != before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quantize m -m int8 --method fp8", "--method is given 2 times"),
        ("quantize m -m int8 --rotation --no-rotation", "contradict"),
        ("compare m int8 -o a --min-psnr=9 --min-psnr=40", "--min-psnr is given 2 times"),
        ("fit m --vram 8GB --vram 9GB", "--vram is given 2 times"),
        ("compare m int8 -o a --arg guidance_scale=3,5", "Write 3.5 or [3,5]"),
    ],
)
def test_no_typed_value_is_dropped_or_guessed(words, message):
    result = dqc_command(*words.split())
    assert result.exit_code == 2
    assert message in result.stderr
