"""Tuning for speed chooses W8A8 for a UNet's convolutions by layer. The clock is a model of a device."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import dqc
from dqc.generation.generator import Generator
from dqc.layers.conv import QuantConv
from dqc.tools.tune import sensitivity
from dqc.tools.tune.convolutions import LABEL, Convolutions
from tests.support.models import toy
from tests.tools.test_tune_speed import WEIGHTS_ALONE, model  # noqa: F401

OUTLIER = "up_blocks.1.resnets.1.conv2"


def w8a8_layers(unet):
    layers = unet.named_modules()
    return {name for name, layer in layers if isinstance(layer, QuantConv) and not layer.is_weight_only}


def set_the_clock(monkeypatch, factor):
    """Each W8A8 convolution multiplies the time by the factor. Nothing else changes it."""
    generate = Generator.generate

    def timed(self, *arguments, **keys):
        return replace(generate(self, *arguments, **keys), seconds=factor ** len(w8a8_layers(self.pipe.unet)))

    monkeypatch.setattr(Generator, "generate", timed)
    monkeypatch.setattr(sensitivity, "CALLS", 3)


@pytest.mark.slow
def test_the_least_sensitive_are_chosen_and_those_that_the_recipe_names_are_left(model, monkeypatch):  # noqa: F811
    set_the_clock(monkeypatch, 0.97)
    base = {"method": "int8", "overrides": {"mid_block.resnets.0.conv1": "none"}}
    tuning = dqc.tune(model, base, min_psnr=35, **WEIGHTS_ALONE)
    chosen = w8a8_layers(dqc.load(model, tuning.recipe).unet)
    assert tuning.passed
    assert len(chosen) > 10
    assert chosen.isdisjoint({OUTLIER, "mid_block.resnets.0.conv1"})
    assert tuning.speed.speedup == pytest.approx(0.97 ** -len(chosen))
    assert [(stage.cause, stage.name) for stage in tuning.speed.stages] == [("weights", LABEL)]


@pytest.mark.slow
def test_they_are_not_ranked_where_they_are_no_faster(model, monkeypatch):  # noqa: F811
    set_the_clock(monkeypatch, 1.01)
    monkeypatch.delattr(sensitivity.LayerProbe, "_measure")
    tuning = dqc.tune(model, "int8", min_psnr=35, **WEIGHTS_ALONE)
    assert not tuning.recipe.overrides
    assert tuning.speed.slower[LABEL] < 1


def test_a_transformer_is_not_even_planned_for_them():
    task = SimpleNamespace(reference=SimpleNamespace(plan=dqc.plan_of(toy())))
    assert Convolutions.of(task, None) is None
