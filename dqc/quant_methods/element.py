"""What every element format provides. A format's file describes it once, and passes that to `register`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FP32_MANTISSA_BITS = 23
FP32_EXPONENT_MASK = 0x7F800000


@dataclass(frozen=True)
class Element:
    """A small number format. Rounding is to nearest, ties to even, and saturates at `largest`."""

    # As checkpoints spell it.
    name: str
    bits: int
    largest: float
    # What the codes are stored as. It never tells one format from another.
    dtype: torch.dtype
    # FP32 -> FP32 on the format's grid. It may overwrite its argument, and so may `encode`.
    round_: Callable[[Tensor], Tensor]
    # FP32 [rows, columns] -> codes [rows, ceil(columns × bits / 8)], and back.
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    has_nan: bool = False
    # A calibrated scale leaves this much room above the largest input that was seen. Integers would lose a bit by it.
    static_headroom: float = 1.0


ELEMENTS: dict[str, Element] = {}


def register(element: Element) -> Element:
    ELEMENTS[element.name] = element
    return element


def round_to_minifloat_(values: Tensor, largest: float, mantissa_bits: int, smallest_normal: float) -> Tensor:
    """Round in place by adding and subtracting a number so large that FP32's own rounding drops the right bits."""
    values.clamp_(-largest, largest)
    binade = (values.view(torch.int32) & FP32_EXPONENT_MASK).view(torch.float32).clamp_min_(smallest_normal)
    offset = binade.mul_(1.5 * 2.0 ** (FP32_MANTISSA_BITS - mantissa_bits))
    return values.add_(offset).sub_(offset)
