import pytest
import torch
from torch import nn

import dqc
from dqc.backends import BACKENDS, Problem, choose
from dqc.backends.check import Trial
from dqc.backends.choice import forget_choices
from dqc.backends.reference import Reference
from tests.support.models import SPECS, quantized

PROBLEM = Problem(SPECS["int8"], 48, 96, torch.float32, torch.device("cpu"))


class Planted(Reference):
    def __init__(self, name, spoil=lambda result, x: result):
        self.name, self.spoil = name, spoil

    def linear(self, x, *rest):
        return self.spoil(super().linear(x, *rest), x)


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Add a backend, and say how long each takes."""
    monkeypatch.setenv("DQC_CACHE", str(tmp_path))
    monkeypatch.setattr("dqc.kernels.cpu.library.obstacle", lambda: "is not wanted here")
    seconds = {}
    monkeypatch.setattr(Trial, "seconds", lambda trial, backend: seconds.get(backend.name, 1.0))

    def add(backend, takes):
        monkeypatch.setitem(BACKENDS, backend.name, backend)
        seconds[backend.name] = takes
        forget_choices()

    yield add
    forget_choices()


def test_the_fastest_wins_and_is_remembered_on_disk(plant):
    plant(Planted("quick"), 0.1)
    assert choose(PROBLEM).name == "quick"
    plant(Planted("quick"), 9.0)
    assert choose(PROBLEM).name == "quick"


def test_a_damaged_record_is_measured_again(plant, tmp_path):
    plant(Planted("quick"), 0.1)
    choose(PROBLEM)
    next((tmp_path / "backends").glob("*.entry")).write_text('{"winner": ')
    plant(Planted("quick"), 9.0)
    assert choose(PROBLEM).name != "quick"


SPOILERS = {
    "a scale off by 2%": lambda result, x: result * 1.02,
    "NaN on a zero row": lambda result, x: result * (x.abs().amax(1, True) / x.abs().amax(1, True)),
    "overflow on an outlier": lambda result, x: result.half().float(),
    "a lost last channel": lambda result, x: torch.cat([result[:, :-1], 0 * result[:, -1:]], 1),
    "a wrong dtype": lambda result, x: result.double(),
    "a crash": lambda result, x: 1 / 0,
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_wrong_backend_loses_with_a_warning_however_fast(plant, caplog, fault):
    plant(Planted("wrong", SPOILERS[fault]), 1e-9)
    assert choose(PROBLEM).name != "wrong"
    assert "wrong failed its check" in caplog.text
    with pytest.raises(dqc.DqcError, match="pinned backend wrong is wrong"):
        choose(PROBLEM, ("wrong",))


def test_a_pin_holds_by_argument_or_variable(monkeypatch):
    assert quantized(nn.Linear(8, 8), "int8", backend="reference").kernel == "reference (emulated)"
    monkeypatch.setenv("DQC_BACKEND", "scaled_mm, cpu_torch")
    assert quantized(nn.Linear(8, 8), "fp8").kernel == "cpu_torch (emulated)"


@pytest.mark.parametrize(("pin", "message"), [("scaled_mm", "needs an NVIDIA card"), ("refrence", "'reference'")])
def test_an_unusable_pin_is_an_error_and_changes_nothing(pin, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(dqc.DqcError, match=message):
        dqc.quantize(model, "fp8", backend=pin)
    assert type(model[0]) is nn.Linear
