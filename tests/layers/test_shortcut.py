"""A small INT8 layer's one call into C++ gives the bits of the usual way."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dqc.backends import BACKENDS
from dqc.kernels.cpu import library
from dqc.layers.product import Shortcut
from tests.support.models import quantized

pytestmark = pytest.mark.skipif(library.obstacle() is not None, reason="needs dqc's CPU kernels")
WEIGHT_ONLY = {"method": "int8", "activations": "none"}


def both_ways(original, recipe):
    """A pinned backend takes no shortcut. The other layer gets one whichever backend won its race here."""
    backend = "cpu_float" if "activations" in recipe else "cpu_int16"
    usual, short = (quantized(copy.deepcopy(original), recipe, backend=backend) for _ in range(2))
    problem = short.problem(torch.device("cpu"), original.weight.dtype)
    short._shortcut = Shortcut.of(short.spec, problem, BACKENDS[backend])
    assert (usual._shortcut, bool(short._shortcut)) == (None, True)
    return usual, short


@pytest.mark.parametrize("columns", [7, 12, 48, 256])
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [({"method": "int8"}, torch.float32), ({"method": "int8"}, torch.bfloat16), (WEIGHT_ONLY, torch.float32)],
    ids=str,
)
def test_it_gives_the_backends_bits(recipe, dtype, columns):
    usual, short = both_ways(nn.Linear(columns, 19, bias=columns != 12, dtype=dtype), recipe)

    @given(st.lists(st.integers(0, 9), max_size=3), st.sampled_from([1.0, 1e30, float("inf"), float("nan")]))
    def check(batch, outlier):
        x = torch.randn(*batch, 2 * columns, dtype=dtype)[..., ::2]
        x[..., 0] *= outlier
        torch.testing.assert_close(short(x), usual(x), rtol=0, atol=0, equal_nan=True)

    check()


def test_the_last_input_is_reused_only_while_its_values_and_its_rotation_are_the_same():
    x = torch.randn(4, 64)
    for rotation in (True, True, False, True):
        usual, short = both_ways(nn.Linear(64, 8), {"method": "int8", "rotation": rotation})
        assert torch.equal(short(x), usual(x))
    x.numpy()[-1, -1] = 50  # This counts no version.
    assert torch.equal(short(x), usual(x))


@pytest.mark.parametrize(("rows", "calls"), [(64, ["int8_layer"]), (4096, [])])
def test_only_a_small_product_takes_it(rows, calls, monkeypatch):
    layer, call, made = quantized(nn.Linear(128, 128), "int8"), library.call, []
    layer._shortcut = Shortcut.of(layer.spec, layer.problem(torch.device("cpu"), torch.float32), BACKENDS["cpu_int16"])
    monkeypatch.setattr(library, "call", lambda name, *rest: (made.append(name), call(name, *rest)))
    layer(torch.randn(rows, 128))
    assert [name for name in made if name.endswith("_layer")] == calls
