"""The operands of cuBLAS's block-scaled matmuls, whose scales lie in swizzled tiles."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from dqc.kernels.operator import operator
from dqc.kernels.swizzle import empty_tiles, swizzle
from dqc.quant_methods import Quantized


class Tiled(NamedTuple):
    codes: Tensor
    tiles: Tensor
    outer_scales: Tensor | None = None


def tiled_weight(weight: Quantized) -> Tiled:
    """Anew for each call. A kept copy would miss a write through `.data`, and then meet new codes with old scales."""
    return Tiled(weight.codes, swizzle(weight.scales), weight.outer_scales)


def tiled_inputs(inputs: Quantized) -> Tiled:
    return Tiled(inputs.codes, swizzle_any_rows(inputs.scales), inputs.outer_scales)


@operator(lambda scales: empty_tiles(scales.shape[0], scales.shape[1], scales.device))
def swizzle_any_rows(scales: Tensor) -> Tensor:
    """Opaque to the compiler, which would make a second graph for one tile of rows, and on torch 2.11 none."""
    return swizzle(scales)
