"""Which backends each generation of card is offered, and what its owner is told."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import dqc
from dqc.backends import BACKENDS, Problem, expected, hardware, native_methods
from dqc.backends.choice import recommended_method
from dqc.backends.refusals import Cause
from dqc.loading.file_to_file import quantize_files
from dqc.planning.convert import choose_backends
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.element import ELEMENTS
from tests.support.models import SPECS

pytest.importorskip("triton")
CUDA = torch.device("cuda")
EMULATED = "triton_unpacking"
FIRST_CHOICES = {
    (7, 5): ("dequantized",) * 5,
    (8, 0): ("triton_int8", EMULATED, EMULATED, EMULATED, EMULATED),
    (8, 9): ("triton_int8", "triton_scaled_mm", EMULATED, EMULATED, EMULATED),
    (9, 0): ("triton_int8", "triton_scaled_mm", EMULATED, EMULATED, EMULATED),
    (10, 0): ("triton_int8", "triton_scaled_mm", "triton_block_scaled_mm", "triton_mx", EMULATED),
    (12, 0): ("triton_int8", "triton_scaled_mm", "triton_mx", EMULATED, EMULATED),
}


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("dqc.planning.description.best_device", lambda: CUDA)
    return lambda capability: monkeypatch.setattr(
        hardware, "cuda_capability", lambda device: capability if device == CUDA else (0, 0)
    )


def first_choice(name):
    return expected(Problem(SPECS[name], 3072, 3072, torch.bfloat16, CUDA)).name


@pytest.mark.parametrize("capability", FIRST_CHOICES, ids=str)
def test_each_card_is_offered_its_native_kernels_first(card, capability):
    card(capability)
    names = "int8", "fp8", "mxfp4", "mxfp4-floor-mxfp8", "int8-weight-only"
    assert tuple(map(first_choice, names)) == FIRST_CHOICES[capability]


def test_mxfp4_goes_through_torch_only_on_the_cards_for_which_torch_has_it(card):
    def refusal(name):
        return BACKENDS["block_scaled_mm"].refusal(Problem(SPECS[name], 3072, 3072, torch.bfloat16, CUDA))

    card((10, 3))
    assert refusal("mxfp4") is None
    card((12, 0))
    assert (refusal("mxfp4").cause, refusal("nvfp4"), refusal("mxfp8")) == (Cause.MACHINE, None, None)


@pytest.mark.parametrize(
    ("capability", "backend"), [((8, 9), "triton_block_fp8"), ((9, 0), "triton_block_fp8_mm"), ((8, 0), EMULATED)]
)
def test_block_fp8_is_native_wherever_fp8_is(card, monkeypatch, capability, backend):
    card(capability)
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    assert first_choice("fp8-block") == backend


@pytest.mark.parametrize("device", [CUDA, torch.device("cpu")], ids=str)
def test_only_plain_torch_takes_a_format_that_no_kernel_names(card, monkeypatch, device):
    card((10, 0))
    monkeypatch.setitem(ELEMENTS, "novel", replace(ELEMENTS["e2m1"], name="novel"))
    scheme = replace(SPECS["mxfp4"].activations, element="novel")
    problem = Problem(QuantSpec("novel", scheme, scheme), 64, 64, torch.bfloat16, device)
    refusals = {name: backend.refusal(problem) for name, backend in BACKENDS.items()}
    willing = {name for name, refusal in refusals.items() if refusal is None or refusal.cause != Cause.FORMAT}
    assert willing == {"dequantized", "cpu_torch", "reference"}


def test_without_triton_torchs_kernels_take_over(card, monkeypatch):
    card((10, 0))
    monkeypatch.setattr("dqc.backends.hardware.triton_version", lambda: None)
    names = "int8", "fp8", "mxfp8", "int8-weight-only"
    assert list(map(first_choice, names)) == ["int_mm", "scaled_mm", "block_scaled_mm", "dequantized"]


def test_a_card_without_fp8_is_told_that_int8_would_be_faster(card, flux_folder, monkeypatch, caplog):
    card((8, 0))
    assert native_methods(CUDA) == ["int8"]
    assert "int8 would be faster" in quantize_files(flux_folder, dqc.Recipe.of("fp8"), None).notes[0]
    monkeypatch.setattr("dqc.layers.linear.choose", lambda problem, pin: expected(problem))
    choose_backends(dqc.load(flux_folder, "fp8"), (), CUDA)
    assert "int8 would be faster" in caplog.text
    card((9, 0))
    assert quantize_files(flux_folder, dqc.Recipe.of("fp8"), None).notes == ()


@pytest.mark.parametrize(("name", "method"), [("NVIDIA GeForce RTX 4090", "int8"), ("NVIDIA L40S", "fp8")])
def test_a_geforce_is_recommended_int8(card, flux_folder, monkeypatch, name, method):
    card((8, 9))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert recommended_method(CUDA) == method
    notes = " ".join(quantize_files(flux_folder, dqc.Recipe.of("fp8"), None, device="cpu").notes)
    assert ("int8 is likely to be faster" in notes) == (method == "int8")


def test_without_triton_the_plan_says_what_that_costs_and_few_bits_are_not_called_native(
    card, flux_folder, monkeypatch
):
    card((8, 9))
    monkeypatch.setattr("dqc.backends.hardware.triton_version", lambda: None)
    monkeypatch.setattr("dqc.backends.refusals.sys", SimpleNamespace(platform="win32"))
    plan = quantize_files(flux_folder, dqc.Recipe.of("w6a8"), None)
    assert {row.emulated for row in plan if row.spec} == {True}
    assert any("several passes" in note and "pip install triton-windows" in note for note in plan.notes)
