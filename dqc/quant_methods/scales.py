"""How a block's largest magnitude becomes its scale. A NaN or Inf in the block always poisons the scale."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.quant_methods import fp8
from dqc.quant_methods.element import FP32_MANTISSA_BITS

E8M0_NAN = 255


@dataclass(frozen=True)
class ScaleFormat:
    dtype: torch.dtype
    # (block maxima in FP32, the element's largest value) -> stored scales.
    encode: Callable[[Tensor, float], Tensor]
    decode: Callable[[Tensor], Tensor]
    # Under an outer scale, the value that the largest block's scale is brought to.
    top: float = 1.0
    # Steps from the encoded scale, in codes, that are tried as well. The one with the least error is kept.
    neighbours: tuple[int, ...] = ()

    def neighbour(self, scales: Tensor, step: int) -> Tensor:
        lowest, highest = (1, 0x7E) if self.dtype == torch.float8_e4m3fn else (0, E8M0_NAN - 1)
        return (scales.view(torch.uint8).int() + step).clamp_(lowest, highest).to(torch.uint8).view(self.dtype)


def fp32_scale_range(largest: float) -> tuple[float, float]:
    """Below, a zero block would divide by zero; above, largest × scale could round up to infinity."""
    fp32 = torch.finfo(torch.float32)
    return fp32.tiny, fp32.max / largest * (1 - fp32.eps)


def _fp32_encode(amax: Tensor, largest: float) -> Tensor:
    # CUDA divides by a Python number as a product with its reciprocal, which would differ from the CPU's bytes.
    scales = amax / torch.full_like(amax, largest)
    # The last term turns an infinite amax into NaN.
    return scales.clamp_(*fp32_scale_range(largest)).add_(amax * 0)


def _fp32_decode(scales: Tensor) -> Tensor:
    return scales.float()  # Not `Tensor.float` itself, at which torch 2.11 breaks the graph.


def _e8m0_encode(amax: Tensor, largest: float, round_up: bool) -> Tensor:
    fraction, exponent = math.frexp(largest)
    bits = amax.view(torch.int32)
    if round_up:
        # This carries into the exponent exactly when amax's mantissa exceeds that of `largest`.
        bits = bits + (round((2 - 2 * fraction) * 2**FP32_MANTISSA_BITS) - 1)
    # The cap keeps largest × scale finite in FP32.
    codes = (bits >> FP32_MANTISSA_BITS).clamp_(exponent - 1, E8M0_NAN - 1).sub_(exponent - 1)
    return torch.where(amax < math.inf, codes, E8M0_NAN).to(torch.uint8)


def _e8m0_up(amax: Tensor, largest: float) -> Tensor:
    """The smallest power of two with which no value saturates."""
    return _e8m0_encode(amax, largest, round_up=True)


def _e8m0_floor(amax: Tensor, largest: float) -> Tensor:
    """The OCP rule, 2^(floor(log2 amax) - emax), which clips the top of some blocks."""
    return _e8m0_encode(amax, largest, round_up=False)


def _e8m0_decode(codes: Tensor) -> Tensor:
    bits = codes.to(torch.int32) << FP32_MANTISSA_BITS
    # The top mantissa bit turns FP32's zero into 2^-127, and its infinity into NaN.
    special = (codes == 0) | (codes == E8M0_NAN)
    return bits.add_(special, alpha=1 << (FP32_MANTISSA_BITS - 1)).view(torch.float32)


def _e4m3_encode(amax: Tensor, largest: float) -> Tensor:
    scales = amax / torch.full_like(amax, largest)
    return fp8.E4M3.encode(scales.clamp_min_(2.0**-9).add_(amax * 0))


_E8M0 = ScaleFormat(torch.uint8, _e8m0_up, _e8m0_decode)
_E4M3 = ScaleFormat(torch.float8_e4m3fn, _e4m3_encode, fp8.E4M3.decode, top=fp8.LARGEST)
SCALES = {
    "fp32": ScaleFormat(torch.float32, _fp32_encode, _fp32_decode),
    "e8m0_up": _E8M0,
    "e8m0_floor": replace(_E8M0, encode=_e8m0_floor),
    "e8m0_best": replace(_E8M0, neighbours=(-1,)),
    "e4m3": _E4M3,
    # Five steps up put a block's largest value on 4 instead of 6, where FP4's grid is finer.
    "e4m3_best": replace(_E4M3, neighbours=(-2, -1, 1, 2, 3, 4, 5)),
}
