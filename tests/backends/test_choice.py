import os
from dataclasses import replace

import pytest
import torch
from torch import nn

import dqc
from dqc.backends import BACKENDS, Problem, choose
from dqc.backends.base import Reference
from dqc.backends.check import Trial
from dqc.backends.choice import forget_choices
from dqc.errors import RunError
from dqc.kernels import probation
from tests.support.cli import dqc_command
from tests.support.models import SPECS, quantized
from tests.support.simulated_card import simulated_card

PROBLEM = Problem(SPECS["int8"], 48, 96, torch.float32, torch.device("cpu"))
ON_CARD = replace(PROBLEM, device=torch.device("cuda", 0))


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
    monkeypatch.setattr(Trial, "unquantized_seconds", lambda trial: 0.5)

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


def raising(error):
    def spoil(result, x):
        raise error

    return spoil


@pytest.fixture
def card(plant):
    with simulated_card(capability=(8, 9)) as card:
        yield card


def test_a_failure_that_passes_is_not_remembered_and_a_wrong_result_is(plant):
    plant(Planted("quick", raising(RuntimeError("Failed to find C compiler"))), 0.1)
    assert choose(PROBLEM).name != "quick"
    plant(Planted("quick"), 0.1)
    assert choose(PROBLEM).name == "quick"

    plant(Planted("wrong", SPOILERS["a scale off by 2%"]), 0.01)
    assert choose(PROBLEM).name == "quick"
    plant(Planted("wrong", raising(SystemExit("it must not run again"))), 0.01)
    assert choose(PROBLEM).name == "quick"


def test_running_out_of_memory_is_no_kernels_fault(plant, card):
    plant(Planted("quick", raising(torch.OutOfMemoryError("CUDA out of memory"))), 0.1)
    with pytest.raises(torch.OutOfMemoryError):
        choose(ON_CARD)
    plant(Planted("quick"), 0.1)
    assert choose(ON_CARD).name == "quick"


def test_a_kernel_that_poisons_the_device_costs_one_start(plant, card, caplog):
    with pytest.MonkeyPatch.context() as first_start:

        def poison(result, x):
            error = RuntimeError("CUDA error: an illegal memory access was encountered")
            first_start.setattr(torch.accelerator, "synchronize", lambda device: raising(error)(None, None))
            return result

        plant(Planted("poison", poison), 0.1)
        with pytest.raises(RunError, match=r"poison left cuda:0 unusable.*Start again"):
            choose(ON_CARD)
    plant(Planted("poison", raising(SystemExit("it must not run again"))), 0.1)
    assert choose(ON_CARD).name != "poison"
    assert choose(replace(ON_CARD, in_features=128)).name != "poison"
    assert "dqc doctor --retry" in caplog.text


def test_a_tiling_that_poisons_the_device_does_not_ban_its_backend(card):
    with pytest.MonkeyPatch.context() as first_start:

        def poison():
            first_start.setattr(torch.accelerator, "synchronize", lambda device: raising(RuntimeError())(None, None))

        with pytest.raises(RunError, match="kernel tiling left"):
            probation.fault_of("backend", ON_CARD.device, lambda: probation.fault_of("tiling", ON_CARD.device, poison))
    assert probation.fault_of("backend", ON_CARD.device, lambda: None) is None
    assert probation.fault_of("tiling", ON_CARD.device, lambda: None).text == probation.UNFINISHED


def test_a_kernel_that_hangs_until_the_process_is_killed_costs_one_start(plant, card, monkeypatch):
    plant(Planted("hanging", lambda result, x: os._exit(9)), 0.1)
    if (child := os.fork()) == 0:
        try:
            choose(ON_CARD)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    plant(Planted("hanging"), 0.1)
    assert choose(ON_CARD).name != "hanging"

    monkeypatch.setattr("dqc.tools.doctor.examine", lambda device: raising(dqc.DqcError("far enough"))(None, None))
    assert "far enough" in dqc_command("doctor", "--retry").stderr
    forget_choices()
    assert choose(ON_CARD).name == "hanging"


def test_a_process_that_is_killed_while_it_compiles_blames_no_kernel(card):
    def compile_for_ever():
        with probation.paused():
            os._exit(9)

    if (child := os.fork()) == 0:
        try:
            probation.fault_of("kernel", ON_CARD.device, compile_for_ever)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert probation.fault_of("kernel", ON_CARD.device, lambda: None) is None


@pytest.mark.parametrize("software", ["triton", "driver"])
def test_a_new_triton_or_driver_gets_a_new_race(plant, card, monkeypatch, software):
    plant(Planted("quick"), 0.1)
    assert choose(ON_CARD).name == "quick"
    monkeypatch.setattr(f"dqc.kernels.probation.{software}_version", lambda: "newer")
    plant(Planted("quick"), 9.0)
    assert choose(ON_CARD).name != "quick"


def test_a_race_on_a_full_card_does_not_stand_for_one_with_room(plant, card):
    def winner(takes, memory):
        card.memory = memory
        plant(Planted("quick"), takes)
        return choose(ON_CARD).name

    assert winner(9.0, 10**6) != "quick"
    assert winner(0.1, 10**9) == "quick"
    assert winner(9.0, 10**6) == "quick"


def test_the_plan_says_how_much_slower_than_unquantized_a_layer_is(plant, monkeypatch):
    monkeypatch.setattr("dqc.planning.speed_notes.recommended_method", lambda device: "int8")

    def plan(method, takes):
        plant(Planted(f"planted {takes}"), takes)
        return dqc.quantize(nn.Sequential(nn.Linear(96, 48)), method)

    slow = plan("fp8", 0.8)
    assert slow.rows[0].relative_time == 1.6
    assert "fp8: 1 of 1 layers take 1.6× as long as unquantized" in slow.notes[1]
    assert "likely to be in int8" in slow.notes[1]
    assert "likely" not in plan("int8", 0.7).notes[1]
    assert "as long as" not in " ".join(plan("int8", 0.4).notes)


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
