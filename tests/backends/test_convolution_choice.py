"""The check and the race among convolution kernels."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import dqc
from dqc.backends import convolution
from dqc.backends.convolution.kernels import Emulated
from dqc.backends.convolution.problem import ConvolutionProblem, Trial
from dqc.kernels.convolution import reference_convolution

PROBLEM = ConvolutionProblem(16, 8, 16, (1, 3, 3), (1, 1, 1), (1, 1, 1), 1, torch.bfloat16, torch.device("cpu"))
MISTAKES = {
    "a gain of 3%": lambda operands: operands._replace(scales=operands.scales * 1.03),
    "no bias": lambda operands: operands._replace(bias=None),
    "no residual": lambda operands: operands._replace(residual=None),
    "no rotation": lambda operands: operands._replace(rotation=0),
    "shifted": lambda operands: operands._replace(x=operands.x.roll(1, 3)),
    "one group": lambda operands: operands._replace(norm=operands.norm and operands.norm._replace(groups=1)),
}


@dataclass
class Mistaken(Emulated):
    mistake: str
    name = family = "cpu_int16"

    def convolve(self, operands):
        return reference_convolution(MISTAKES[self.mistake](operands))


@pytest.fixture(autouse=True)
def _no_earlier_choice(monkeypatch):
    monkeypatch.setattr(convolution, "_choices", {})


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_check_finds_each_mistake(mistake):
    trial = Trial(PROBLEM)
    assert trial.fault(Emulated()) is None
    assert "off by" in trial.fault(Mistaken(mistake))


def test_a_wrong_kernel_is_left_out_with_a_warning_and_refused_if_pinned(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr(convolution, "NATIVE", [Mistaken("no bias")])
    assert convolution.choose(PROBLEM).kernel.label == "reference (emulated)"
    assert "cpu_int16 failed its check" in caplog.text
    with pytest.raises(dqc.DqcError, match="cpu_int16 convolves wrongly"):
        convolution.choose(PROBLEM, ("cpu_int16",))


@pytest.mark.parametrize(("pin", "label"), [("cpu_int16", "cpu_int16 (native)"), ("reference", "reference (emulated)")])
def test_the_plan_names_the_pinned_kernel(pin, label):
    recipe = {"method": "none", "overrides": {"0": {"method": "int8", "activations": "int8"}}}
    (row,) = dqc.quantize(nn.Sequential(nn.Conv2d(16, 8, 3)), recipe, backend=pin)
    assert row.kernel == label
    assert row.emulated == (pin == "reference")
    assert (row.relative_time is None) == (pin == "reference")
