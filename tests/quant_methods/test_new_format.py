"""A format is one file and one table line. This one is plain INT4, which shares its storage dtype with FP4."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dqc
from dqc.backends import BACKENDS, Problem
from dqc.planning import recipe
from dqc.quant_methods import METHODS, WHOLE, Scheme, element, spec_for
from dqc.tools import doctor
from dqc.tools.tune import sensitivity
from tests.support import pipelines
from tests.support.models import EVERY_TECHNIQUE, quantized, relative_error, run_flux

CPU = torch.device("cpu")


def round_(values):
    return values.round_().clamp_(-7, 7)


def encode(values):
    codes = (round_(F.pad(values, (0, values.shape[1] % 2))) + 8).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4


def decode(codes):
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(1).float() - 8


@pytest.fixture(autouse=True)
def _int4(monkeypatch):
    int4 = element.register(element.Element("int4", 4, 7.0, torch.uint8, round_, encode, decode))
    monkeypatch.setitem(METHODS, "int4", Scheme(int4.name, "fp32", 1, WHOLE))
    # Recipes list the methods as they are imported, which a real line in the table comes before.
    monkeypatch.setitem(recipe._CHOICES, "method", (*recipe.METHOD_NAMES, "int4"))
    yield
    del element.ELEMENTS["int4"]


def rounded(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 7
    return (matrix / scales).round() * scales


@pytest.mark.parametrize("activations", [None, "none"])
def test_every_backend_refuses_it_or_gets_it_right(activations):
    spec, x, weight = spec_for("int4", activations), torch.randn(9, 71), torch.randn(20, 71)
    willing = [b for b in BACKENDS.values() if b.refusal(Problem(spec, 20, 71, torch.float32, CPU)) is None]
    assert {backend.name for backend in willing} == {"cpu_torch", "reference"}
    for backend in willing:
        actual = backend.linear(x, spec.activations, spec.weights.quantize(weight), None)
        torch.testing.assert_close(actual, (x if activations else rounded(x)) @ rounded(weight).T)


def test_it_loads_saves_and_loads_again(flux_folder, tmp_path):
    model, original = dqc.load(flux_folder, "int4"), dqc.load(flux_folder)
    name = "transformer_blocks.0.attn.to_q"
    expected = rounded(original.get_submodule(name).weight.float())
    torch.testing.assert_close(model.get_submodule(name).dequantize(torch.float32), expected)
    dqc.save(model, tmp_path / "saved")
    assert torch.equal(run_flux(dqc.load(tmp_path / "saved")), run_flux(model))
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["layers"]


def test_doctor_examines_it(monkeypatch):
    monkeypatch.setattr(doctor, "CPU_FEATURES", 64)
    (health,) = (method for method in doctor.examine(CPU).methods if method.method == "int4")
    assert (health.kernel, health.native, health.checks) == ("cpu_torch", False, {"cpu_torch": None})


def test_it_is_calibrated_with_every_technique():
    dense, (*inputs, new) = nn.Linear(64, 48), [{"input": x.sign()} for x in torch.randn(5, 64, 64)]
    static = quantized(copy.deepcopy(dense), {"method": "int4", "static_activations": True}, inputs=inputs)
    assert static.fields["input_scale"].item() == pytest.approx(1 / 7)
    fitted = quantized(copy.deepcopy(dense), {"method": "int4", **EVERY_TECHNIQUE}, inputs=inputs)
    assert max(relative_error(layer(**new), dense(**new)) for layer in (static, fitted)) < 0.2


@pytest.mark.slow
def test_it_is_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "CALLS", 2)
    pipelines.unconditional().save_pretrained(tmp_path)
    limit = int(1.1 * dqc.plan_of(dqc.load(tmp_path, "int4", dtype="float32")).bytes)
    tuning = dqc.tune(tmp_path, "int4", max_size=limit, steps=2, seeds=1, dtype="float32")
    assert tuning.passed
    assert tuning.base.weight_bytes < tuning.confirmed.weight_bytes <= limit
