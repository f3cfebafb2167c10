"""FP8 E4M3, the OCP variant with no infinities."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.quant_methods.element import Element, register, round_to_minifloat_

LARGEST = 448.0
# An E4M3 code's bits, moved into an FP16, read as the value divided by this.
HALF_GAIN = 2.0**8


def _round_(values: Tensor) -> Tensor:
    return round_to_minifloat_(values, LARGEST, mantissa_bits=3, smallest_normal=2.0**-6)


def _encode(values: Tensor) -> Tensor:
    # Unclamped, the cast turns overflow into NaN.
    return values.clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def _as_half(codes: Tensor) -> Tensor:
    """Return value / HALF_GAIN as FP16. It ignores the NaN code, which no weight holds."""
    return codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16)


def _decode(codes: Tensor) -> Tensor:
    # Not `.float()`: that is several times slower on a CPU, and does not compile for cards without FP8.
    bits = _as_half(codes).view(torch.int16)
    bits |= (bits + (1 << 7)).bitwise_and_(0x4000)  # Only the NaN code carries this far, and so becomes FP16's NaN.
    return bits.view(torch.float16).float().mul_(HALF_GAIN)


E4M3 = register(
    Element("e4m3", 8, LARGEST, torch.float8_e4m3fn, _round_, _encode, _decode, has_nan=True, static_headroom=2)
)
