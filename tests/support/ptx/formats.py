"""PTX's types, and the way between their bits and NumPy's numbers."""

from typing import NamedTuple

import numpy as np

from tests.support.ptx.faults import Unsupported

UNSIGNED = {1: np.dtype(bool), **{bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}}


class Type(NamedTuple):
    # Of one element: "f16" for f16x2.
    element: str
    bits: int
    # What a register is viewed as. A packed type gives two elements for each lane.
    dtype: np.dtype
    is_float: bool = False


class Grid(NamedTuple):
    mantissa_bits: int
    smallest_exponent: int
    largest: float


TYPES = {
    "pred": Type("pred", 1, UNSIGNED[1]),
    **{f"{kind}{bits}": Type(f"u{bits}", bits, UNSIGNED[bits]) for kind in "ub" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": Type(f"s{bits}", bits, np.dtype(f"i{bits // 8}")) for bits in (8, 16, 32, 64)},
    **{
        name: Type(name.removesuffix("x2"), bits, np.dtype(dtype), is_float=True)
        for name, bits, dtype in [
            ("f64", 64, "f8"),
            ("f32", 32, "f4"),
            ("f32x2", 64, "f4"),
            ("tf32", 32, "u4"),
            ("f16", 16, "f2"),
            ("f16x2", 32, "f2"),
            ("bf16", 16, "u2"),
            ("bf16x2", 32, "u2"),
            ("e4m3", 8, "u1"),
            ("e4m3x2", 16, "u1"),
            ("e2m1", 8, "u1"),
            ("e2m1x2", 8, "u1"),
        ]
    },
}
PRED, U8, U16, U32, S32, U64 = (TYPES[name] for name in ("pred", "u8", "u16", "u32", "s32", "u64"))
GRIDS = {
    "f32": Grid(23, -126, (2 - 2.0**-23) * 2.0**127),
    "f16": Grid(10, -14, 65504.0),
    "bf16": Grid(7, -126, (2 - 2.0**-7) * 2.0**127),
    "e4m3": Grid(3, -6, 448.0),
    "e2m1": Grid(1, 0, 6.0),
}
ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


def _magnitudes(grid, count):
    exponent, mantissa = np.divmod(np.arange(count), 1 << grid.mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << grid.mantissa_bits)
    return np.ldexp(significand, np.maximum(exponent - 1, 0) + grid.smallest_exponent).astype("f4")


_MAGNITUDES = {"e4m3": np.append(_magnitudes(GRIDS["e4m3"], 127), np.nan), "e2m1": _magnitudes(GRIDS["e2m1"], 8)}
_VALUES = {name: np.concatenate([half, -half]).astype("f4") for name, half in _MAGNITUDES.items()}


def decode(stored, type_):
    """From an array of `type_.dtype`. Narrow floats become FP32, and FP4's last axis doubles."""
    match type_.element:
        case "f16":
            return stored.astype("f4")
        case "bf16":
            return (stored.astype("u4") << 16).view("f4")
        case "tf32":
            return (stored & 0xFFFFE000).view("f4")
        case "e4m3":
            return _VALUES["e4m3"].take(stored)
        case "e2m1":
            return _VALUES["e2m1"].take(np.stack([stored & 15, stored >> 4], -1)).reshape(*stored.shape[:-1], -1)
    return stored


def encode(values, type_, rounding="rn"):
    """Round floats once, and give their bits. FP8 and FP4 saturate."""
    element = type_.element
    if element in ("f64", "f32", "f16") and rounding == "rn":
        return values.astype(type_.dtype, copy=False).view(UNSIGNED[type_.bits])
    if element not in GRIDS:
        raise Unsupported(f"rounding to {element}")
    if element != "bf16" or values.itemsize != 4 or rounding != "rn":
        values = _round_to_grid(values, GRIDS[element], rounding)
    if element == "bf16":
        bits = values.astype("f4", copy=False).view("u4")
        stored = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    elif element in _MAGNITUDES:
        stored = _codes(values, element)
    else:
        stored = values
    return stored.astype(type_.dtype).view(UNSIGNED[type_.bits])


def _round_to_grid(values, grid, rounding):
    values = values.astype("f8")
    exponent = np.maximum(np.frexp(values)[1] - 1, grid.smallest_exponent) - grid.mantissa_bits
    rounded = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -exponent)), exponent)
    if rounding == "rn":
        return rounded
    # Rounding toward zero never overflows.
    lowest = -np.inf if rounding == "rm" else -grid.largest
    highest = np.inf if rounding == "rp" else grid.largest
    return np.where(np.isfinite(values), np.clip(rounded, lowest, highest), values)


def _codes(values, element):
    magnitudes = _MAGNITUDES[element]
    codes = magnitudes.searchsorted(np.minimum(abs(values), GRIDS[element].largest))
    codes = np.where(np.isnan(values), len(magnitudes) - 1, codes + len(magnitudes) * np.signbit(values))
    return codes if element == "e4m3" else codes[0::2] | codes[1::2] << 4


def flush_subnormals(values):
    return np.where(abs(values) < 2.0**-126, values * 0, values)
