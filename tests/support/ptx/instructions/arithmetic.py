"""Arithmetic and comparisons, lane by lane. An `.approx` result is as exact as NumPy makes it."""

from functools import reduce

import numpy as np

from tests.support.ptx.faults import require
from tests.support.ptx.formats import PRED, ROUNDINGS, TYPES, encode, flush_subnormals
from tests.support.ptx.instructions.table import instruction


def fused_multiply_add(a, b, c):
    """Rounded to odd in 64 bits, so that the rounding to a narrower type is the only one."""
    product = np.multiply(a, b, dtype="f8")
    total = product + c
    recovered = total - product
    error = (product - (total - recovered)) + (c - recovered)
    toward_zero = total.view("i8") - (error * total < 0)
    return (toward_zero | (abs(error) > 0)).view("f8")


ON_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *values: reduce(np.fmin, values),
    "max": lambda *values: reduce(np.fmax, values),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda values: 1 / np.sqrt(values, dtype="f8"),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}
KEEPING_NAN = {"min": lambda *values: reduce(np.minimum, values), "max": lambda *values: reduce(np.maximum, values)}
# For a directed rounding, which needs more bits than FP32's result has.
WIDENED = {
    "add": lambda a, b: fused_multiply_add(a, 1, b),
    "mul": lambda a, b: fused_multiply_add(a, b, 0),
    "fma": fused_multiply_add,
}
ON_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}
ORDERINGS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _unordered(a, b):
    return np.isnan(a) | np.isnan(b)


def _or_unordered(compare):
    return lambda a, b: compare(a, b) | _unordered(a, b)


COMPARISONS = ORDERINGS | {f"{name}u": _or_unordered(compare) for name, compare in ORDERINGS.items()}
COMPARISONS |= {"nan": _unordered, "num": lambda a, b: ~_unordered(a, b)}


@instruction(*ON_FLOATS, *ON_INTEGERS, modifiers="rn rz rm rp ftz approx full NaN lo hi wide relu")
def arithmetic(opcode):
    if opcode.types[0].is_float:
        return _on_floats(opcode)
    if {"hi", "wide"} & set(opcode.modifiers):
        return _wide_product(opcode)
    function = ON_INTEGERS[opcode.name]
    if "relu" in opcode.modifiers:
        return lanewise(lambda a, b: function(a, b).clip(min=0), opcode.types[0])
    return lanewise(function, opcode.types[0])


def lanewise(function, type_):
    def execute(warp, result, *sources):
        warp.write(result, function(*[warp.read(source, type_) for source in sources]))

    return execute


def _on_floats(opcode):
    # sm100 mixes precisions: the last operand and the result are then FP32.
    result_type, first_type = opcode.types[0], opcode.types[-1]
    rounding = opcode.choice({name: name for name in ROUNDINGS}, "rn")
    table = KEEPING_NAN if "NaN" in opcode.modifiers else ON_FLOATS if rounding == "rn" else WIDENED
    require(opcode.name in table and "relu" not in opcode.modifiers, opcode.text)
    require(result_type.element != "f64" or (opcode.name != "fma" and rounding == "rn"), opcode.text)
    function, flushes = table[opcode.name], "ftz" in opcode.modifiers
    if opcode.types == [TYPES["f32"]] and isinstance(function, np.ufunc) and not flushes:
        return lanewise(function, result_type)

    def execute(warp, result, *sources):
        values = [warp.read_numbers(source, first_type) for source in sources[:-1]]
        values.append(warp.read_numbers(sources[-1], result_type))
        exact = flush_subnormals(function(*map(flush_subnormals, values))) if flushes else function(*values)
        warp.write(result, encode(exact, result_type, rounding))

    return execute


def _wide_product(opcode):
    type_, is_high = opcode.types[0], "hi" in opcode.modifiers
    result_type = type_ if is_high else TYPES[f"{type_.element[0]}{2 * type_.bits}"]
    wide = object if type_.bits == 64 else f"{type_.dtype.kind}8"

    def execute(warp, result, a, b, addend=None):
        product = warp.read(a, type_).astype(wide) * warp.read(b, type_).astype(wide)
        kept = (product >> type_.bits if is_high else product).astype(result_type.dtype)
        warp.write(result, kept if addend is None else kept + warp.read(addend, result_type))

    return execute


@instruction("setp", modifiers=f"{' '.join(COMPARISONS)} ftz")
def set_predicate(opcode):
    compare, type_, flushes = opcode.choice(COMPARISONS), opcode.types[0], "ftz" in opcode.modifiers

    def execute(warp, result, *sources):
        values = [warp.read_numbers(source, type_) for source in sources]
        holds = compare(*map(flush_subnormals, values)) if flushes else compare(*values)
        if isinstance(result, list):  # One for each half of a packed type.
            for predicate, half in zip(result, holds.reshape(-1, 2).T, strict=True):
                warp.write(predicate, half.copy())
        else:
            warp.write(result, holds)

    return execute


@instruction("selp")
def select(opcode):
    type_ = opcode.types[0]

    def execute(warp, result, a, b, predicate):
        warp.write(result, np.where(warp.read(predicate, PRED), warp.read(a, type_), warp.read(b, type_)))

    return execute
