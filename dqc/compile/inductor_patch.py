"""Teach Inductor that `k·a + k·b` is a multiple of `a + b`.

FLUX joins `a` text tokens with `b` image tokens. With both lengths dynamic, torch 2.13 cannot prove that the
joined activation has a whole number of rows, and a fused quantization kernel dies with `CantSplit`. torch 2.14
proves it, so this file can go when nothing that dqc supports pins 2.13; vLLM 0.32 does.
"""

from __future__ import annotations

from typing import Any

import sympy

# Polynomial division grows quickly with the number of symbols.
MAX_SYMBOLS = 20


def divides_exactly(numerator: sympy.Expr | int, denominator: sympy.Expr | int) -> bool:
    """True only if numerator = denominator × a polynomial with integer coefficients in integer symbols."""
    numerator, denominator = sympy.sympify(numerator), sympy.sympify(denominator)
    symbols = sorted(numerator.free_symbols | denominator.free_symbols, key=str)
    if not 0 < len(symbols) <= MAX_SYMBOLS or not (_is_polynomial(numerator) and _is_polynomial(denominator)):
        return False
    top, bottom = (sympy.Poly(side, *symbols, domain=sympy.ZZ) for side in (numerator, denominator))
    # `auto=False` keeps the division in the integers: a + b over 2a + 2b must leave a remainder.
    return not bottom.is_zero and top.rem(bottom, auto=False).is_zero


def is_needed() -> bool:
    """Whether Inductor, as it stands now, lacks the proof."""
    a, b = sympy.symbols("a b", integer=True, positive=True)
    return not _allocator()().statically_known_multiple_of(15360 * a + 15360 * b, a + b)


def is_applied() -> bool:
    return hasattr(_allocator().statically_known_multiple_of, "without_proof")


def apply() -> bool:
    """Add the proof if torch lacks it. Return whether the patch is in place."""
    if is_needed():
        original = _allocator().statically_known_multiple_of

        def patched(self: Any, numerator: sympy.Expr, denominator: sympy.Expr | int) -> bool:
            return original(self, numerator, denominator) or divides_exactly(numerator, denominator)

        patched.without_proof = original  # type: ignore[attr-defined]
        _allocator().statically_known_multiple_of = patched
    return is_applied()


def _is_polynomial(expression: sympy.Expr) -> bool:
    if expression.is_Add or expression.is_Mul:
        return all(map(_is_polynomial, expression.args))
    if expression.is_Pow:
        return bool(expression.exp.is_Integer and expression.exp > 0 and _is_polynomial(expression.base))
    return bool(expression.is_Integer or (expression.is_Symbol and expression.is_integer))


def _allocator() -> Any:
    from torch._inductor.sizevars import SizeVarAllocator

    return SizeVarAllocator
