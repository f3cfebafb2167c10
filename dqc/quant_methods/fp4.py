"""FP4 E2M1: the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, sign in bit 3, the even column in the low nibble."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods.element import Element, register, round_to_minifloat_

LARGEST = 6.0
# An E2M1 code's bits, moved into an FP16, read as the value divided by this.
HALF_GAIN = 2.0**14


def _round_(values: Tensor) -> Tensor:
    return round_to_minifloat_(values, LARGEST, mantissa_bits=1, smallest_normal=1.0)


def _encode(values: Tensor) -> Tensor:
    if values.shape[-1] % 2:
        values = F.pad(values, (0, 1))
    signs = values.signbit().to(torch.uint8)
    magnitudes = _round_(values.abs_()).mul_(1 / HALF_GAIN).half().view(torch.int16) >> 9
    codes = magnitudes.to(torch.uint8).add_(signs, alpha=8)
    return torch.add(codes[..., 0::2], codes[..., 1::2], alpha=16)


def _as_half(codes: Tensor) -> Tensor:
    """Return value / HALF_GAIN as FP16, two columns for each byte."""
    if torch.compiler.is_compiling():  # Inductor cannot fuse through a view that changes the element's width.
        lanes = torch.stack((codes << 4, codes), dim=-1).flatten(-2).to(torch.int16) << 8
    else:
        lanes = codes.to(torch.int32).mul_((1 << 12) + (1 << 24)).view(torch.int16)
    # Each nibble now tops its own 16-bit lane. The shift parts the sign from the magnitude.
    return lanes.bitwise_right_shift_(3).bitwise_and_(-0x7200).view(torch.float16)


def _decode(codes: Tensor) -> Tensor:
    return _as_half(codes).float().mul_(HALF_GAIN)


E2M1 = register(Element("e2m1", 4, LARGEST, torch.uint8, _round_, _encode, _decode, static_headroom=2))
