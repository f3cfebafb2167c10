"""Layers that read one input quantize it once, and never see a stale result."""

import threading
import weakref

import pytest
import torch
from torch import nn

import dqc
from dqc.backends import BACKENDS
from dqc.quant_methods.scheme import StaticScheme
from tests.support.models import flux, quantized, run_flux


@pytest.fixture
def made(monkeypatch):
    """Weak references to each quantized input."""
    made, kind = [], type(BACKENDS["cpu_torch"])
    original = kind.fake_quantize_to_fp32

    def counted(self, x, scheme):
        made.append(weakref.ref(values := original(self, x, scheme)))
        return values

    monkeypatch.setattr(kind, "fake_quantize_to_fp32", counted)
    return made


def layers(made, *recipes):
    result = [quantized(nn.Linear(32, 8), recipe, backend="cpu_torch") for recipe in recipes or ("fp8",) * 3]
    made.clear()
    return result


def test_a_flux_block_quantizes_each_of_its_inputs_once(made):
    model = flux(dual=0, single=1)
    dqc.quantize(model, "fp8", backend="cpu_torch")
    made.clear()
    run_flux(model)
    assert len(made) == 2  # For Q, K, V and the MLP, and for the output projection.


@pytest.mark.parametrize("shape", [(5, 32), (2, 5, 32)])
def test_shared_results_are_those_of_separate_inputs(made, shape):
    group, x = layers(made), torch.randn(shape)
    shared = [layer(x) for layer in group]
    assert len(made) == 1
    assert all(torch.equal(result, layer(x.clone())) for result, layer in zip(shared, group, strict=True))


CHANGES = {
    "in place": lambda x: x.mul_(2),
    "through a view": lambda x: (x[0].zero_(), x)[1],
    "new data": lambda x: (setattr(x, "data", x * 2), x)[1],
    "other rows": lambda x: x[1:],
    "fewer rows": lambda x: x[:1],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_is_quantized_again(made, mode, change):
    q, k, _ = layers(made)
    with mode():
        x = torch.randn(2, 5, 32)
        q(x)
        x = CHANGES[change](x)
        assert torch.equal(k(x), k(x.clone()))


def test_a_write_that_counts_no_version_is_seen_by_the_next_pass(made):
    group, x = layers(made), torch.randn(5, 32)
    for _ in range(2):
        x.numpy()[:] += 1
        results = [layer(x) for layer in group]
    assert all(torch.equal(result, layer(x.clone())) for result, layer in zip(results, group, strict=True))


def test_other_schemes_and_other_threads_share_nothing(made):
    (q, k, v), x = layers(made, "fp8", "mxfp4", "mxfp4"), torch.randn(5, 32)
    q(x), k(x)
    thread = threading.Thread(target=v, args=(x,))
    thread.start()
    thread.join()
    assert len(made) == 3


def test_static_scales_are_not_mistaken_for_each_other(made):
    (q, k, _), x = layers(made), torch.randn(5, 32)
    for layer, scale in ((q, 1e-4), (k, 1e-2)):
        scheme = StaticScheme("e4m3", "fp32", 0, 0, tensor_scale=torch.full((1, 1), scale))
        operands = x, scheme, layer.spec.weights.quantize(torch.randn(8, 32)), None
        torch.testing.assert_close(*(BACKENDS[name].linear(*operands) for name in ("cpu_torch", "reference")))


def test_nothing_outlives_the_input_and_only_one_result_is_kept(made):
    (q, k, _), x, y = layers(made), torch.randn(2, 5, 32), torch.randn(2, 5, 32)
    q(x), k(y)
    assert [own() is None for own in made] == [True, False]
    source = weakref.ref(y)
    del y
    assert source() is None
    assert made[1]() is None
