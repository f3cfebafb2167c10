import copy

import pytest
import torch
from torch import nn

import dqc
from dqc.calibration import fitting
from dqc.quant_methods import spec_for
from tests.support.models import EVERY_TECHNIQUE, quantized, relative_error, structured_inputs


@pytest.mark.parametrize(
    ("method", "technique"),
    [
        ("int8", {"rotation": False, "smoothing": True}),
        ("mxfp4", {"low_rank": 16}),
        ("nvfp4", {"activations": "none", "gptq": True}),
        ("fp8", {"granularity": "block", "activations": "none", "gptq": True}),
        ("mxfp4", EVERY_TECHNIQUE | {"dual_scale": True}),
    ],
)
def test_each_technique_lowers_the_error_on_new_inputs(method, technique):
    dense, (*inputs, new) = nn.Linear(128, 96), structured_inputs(128, 9)
    plain = {key: value for key, value in technique.items() if key not in ("smoothing", "low_rank", "gptq")}
    before = quantized(copy.deepcopy(dense), {"method": method, **plain})
    after = quantized(copy.deepcopy(dense), {"method": method, **technique}, inputs=inputs)
    assert relative_error(after(**new), dense(**new)) < 0.85 * relative_error(before(**new), dense(**new))
    assert relative_error(new["input"] @ after.weight.T + dense.bias, dense(**new)) < 0.15


def test_a_convolution_is_calibrated_on_its_patches():
    dense = nn.Conv2d(16, 24, 3, stride=2, padding=1, padding_mode="reflect")
    *inputs, new = (
        {"input": own["input"].T.reshape(1, 16, 32, 32).cumsum(-1)} for own in structured_inputs(16, 9, 1024)
    )
    before = quantized(copy.deepcopy(dense), "mxfp4")
    after = quantized(copy.deepcopy(dense), {"method": "mxfp4", **EVERY_TECHNIQUE}, inputs=inputs)
    assert relative_error(after(**new), dense(**new)) < 0.5 * relative_error(before(**new), dense(**new))


def test_what_does_not_hold_on_other_samples_is_dropped():
    fitted_to, held_out = torch.randn(2, 256, 64)
    fitted_to[:, :32] *= 1e-3
    held_out[:, :32] *= 100
    recipe = {"method": "int8", "rotation": False, "smoothing": True, "gptq": True, "static_activations": True}
    holder = nn.Sequential(nn.Linear(64, 64))
    dqc.quantize(holder, recipe, inputs=[{"input": fitted_to}, {"input": held_out}])
    assert set(holder[0].fields) == {"weight_codes", "weight_scale"}


@pytest.mark.parametrize("method", ["fp8", "nvfp4"])
def test_a_static_scale_does_not_follow_the_input_but_hides_no_nan_or_inf(method):
    dense, (*inputs, new) = nn.Linear(512, 32, bias=False), [{"input": x} for x in torch.randn(5, 64, 512)]
    layer, x = (
        quantized(copy.deepcopy(dense), {"method": method, "static_activations": True}, inputs=inputs),
        new["input"],
    )
    assert relative_error(layer(x), dense(x)) < {"fp8": 0.05, "nvfp4": 0.15}[method]
    assert relative_error(layer(1000 * x), dense(1000 * x)) > 0.5
    x[3, 5], x[7, 1] = torch.nan, torch.inf
    assert layer(x).isnan().any(1).tolist() == [row in (3, 7) for row in range(len(x))]


def test_gptq_equals_optimal_brain_surgery_one_column_at_a_time(monkeypatch):
    monkeypatch.setattr(fitting, "BATCH", 7)
    weight, x = torch.randn(6, 24), structured_inputs(24)[0]["input"]
    nearest, hessian = spec_for("int8", rotation=0).weights.quantize(weight), x.T @ x
    damped = (hessian / hessian.diagonal().mean() + fitting.DAMPING * torch.eye(24)).double()
    values, left = weight.double() / nearest.scales, hessian.diagonal().argsort(descending=True).tolist()
    while left:
        inverse = damped[left][:, left].inverse()
        error = values[:, left[0]] - values[:, left[0]].round().clamp(-127, 127)
        values[:, left] -= error[:, None] * inverse[0] / inverse[0, 0]
        left.pop(0)
    assert torch.equal(fitting.round_with_gptq(weight, hessian, nearest).codes, values.round().to(torch.int8))


def test_a_lone_model_needs_inputs_and_stays_as_it_was():
    holder = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(dqc.DqcError, match="inputs="):
        dqc.quantize(holder, {"method": "int8", "gptq": True})
    assert type(holder[0]) is nn.Linear
