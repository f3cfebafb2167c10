import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._inductor.codegen.simd import CantSplit, SIMDKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

import dqc
from dqc.compile import inductor_patch
from dqc.compile.inductor_patch import divides_exactly
from tests.support.cli import python
from tests.support.models import flux

a, b, c = sympy.symbols("a b c", integer=True, positive=True)
IS_AFFECTED = torch.__version__.startswith("2.13.")


def remove_patch():
    if inductor_patch.is_applied():
        SizeVarAllocator.statically_known_multiple_of = SizeVarAllocator.statically_known_multiple_of.without_proof


@pytest.fixture(autouse=True)
def _unpatched():
    remove_patch()
    yield
    remove_patch()


@pytest.fixture
def without_the_proof(monkeypatch):
    """So that the patch's life cycle is tested on every torch."""
    monkeypatch.setattr(SizeVarAllocator, "statically_known_multiple_of", lambda self, top, bottom: top == bottom)


def split_joined_tokens():
    with V.set_graph_handler(GraphLowering(torch.fx.symbolic_trace(lambda: 0))):
        return SIMDKernel._split_iteration_ranges([a + b, sympy.Integer(15360)], [[15360 * a + 15360 * b], []])[0]


def fail_then_patch():
    with pytest.raises(CantSplit):
        split_joined_tokens()
    assert inductor_patch.apply()
    assert split_joined_tokens() == [[a + b], [15360]]


@pytest.mark.skipif(not IS_AFFECTED, reason="only torch 2.13 has the fault; `make test-vllm` runs this")
def test_the_real_cant_split_is_gone():
    # In a new process, since importing vLLM-Omni patches the same method.
    result = python("-c", f"from {__name__} import fail_then_patch; fail_then_patch()")
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(IS_AFFECTED, reason="torch 2.13 needs the patch")
def test_it_stays_out_where_torch_has_the_proof():
    original = SizeVarAllocator.statically_known_multiple_of
    assert not inductor_patch.apply()
    assert SizeVarAllocator.statically_known_multiple_of is original
    assert split_joined_tokens() == [[a + b], [15360]]


@pytest.mark.usefixtures("without_the_proof")
def test_compile_blocks_applies_it_once_and_it_can_be_removed():
    original = SizeVarAllocator.statically_known_multiple_of
    dqc.compile_blocks(flux(), backend="eager")
    patched = SizeVarAllocator.statically_known_multiple_of
    assert SizeVarAllocator().statically_known_multiple_of(7 * a + 7 * b, a + b)
    assert SizeVarAllocator().statically_known_multiple_of(FloorDiv(a, 2), FloorDiv(a, 2))
    assert inductor_patch.apply()
    assert SizeVarAllocator.statically_known_multiple_of is patched
    remove_patch()
    assert SizeVarAllocator.statically_known_multiple_of is original


TERMS = st.tuples(st.integers(-6, 6), st.sampled_from([sympy.Integer(1), a, b, c, a * b, a**2]))
POLYNOMIALS = st.lists(TERMS, min_size=1, max_size=3).map(lambda terms: sum(k * term for k, term in terms))


@given(POLYNOMIALS, POLYNOMIALS, POLYNOMIALS | st.just(0), st.integers(1, 3), st.tuples(*[st.integers(1, 999)] * 3))
def test_every_yes_is_true_of_integers_and_every_product_gets_one(divisor, quotient, rest, factor, values):
    top, bottom = sympy.expand(divisor * quotient + rest), sympy.expand(divisor * factor)
    if divides_exactly(top, bottom):
        at = dict(zip((a, b, c), values, strict=True))
        assert int(top.subs(at)) % int(bottom.subs(at)) == 0 if bottom.subs(at) else top.subs(at) == 0
    if divisor.free_symbols:
        assert divides_exactly(sympy.expand(divisor * quotient), divisor)


def test_it_claims_nothing_beyond_small_integer_polynomials():
    real, many = sympy.Symbol("x"), sympy.symbols("s:21", integer=True)
    assert divides_exactly(3 * sum(many[:20]), sum(many[:20]))
    assert not divides_exactly(3 * sum(many), sum(many))
    for top, bottom in (
        (a + b, 2 * a + 2 * b),
        (a * real, a),
        (a * FloorDiv(b, 2), a),
        (a * b / 2, a),
        (a / b, a),
        (a, 0),
    ):
        assert not divides_exactly(top, bottom)
