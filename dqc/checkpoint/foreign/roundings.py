"""The plainest way to round a matrix to each format that dqc reads and does not write.

They say how large an error a format explains. A real writer searches for its scales, and so does a little better.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods import WHOLE, Scheme, int8
from dqc.quant_methods.rotation import rotate

# FP32 rows -> the values that the format would hold for them.
Rounding = Callable[[Tensor], Tensor]
# GGUF types that the gguf package cannot write -> levels, values in a block, and whether a block has an offset.
_GGUF_GRIDS = {
    "Q2_K": (4, 16, True),
    "Q3_K": (8, 16, False),
    "Q4_K": (16, 32, True),
    "Q5_K": (32, 32, True),
    "Q6_K": (64, 16, False),
    "IQ2_XS": (4, 32, False),
    "IQ2_S": (4, 32, False),
    "IQ4_NL": (16, 32, False),
    "IQ4_XS": (16, 32, False),
}
_GGUF_BLOCK = 32


def cast(dtype: torch.dtype) -> Rounding:
    return lambda matrix: matrix.to(dtype).float()


def scaled(dtype: torch.dtype, block_rows: int, block_columns: int) -> Rounding:
    if not dtype.is_floating_point:
        return Scheme(int8.INT8.name, "fp32", min(block_rows, (1 << 16) - 1), block_columns % (1 << 16)).fake_quantize

    def rounding(matrix: Tensor) -> Tensor:
        """A float's error is in proportion to the value, whichever block its scale is for."""
        scales = _nonzero(matrix.abs().amax(1, keepdim=True)) / torch.finfo(dtype).max
        return (matrix / scales).to(dtype).float() * scales

    return rounding


def grid(levels: int, block: int, has_offset: bool = False) -> Rounding:
    """Evenly spaced levels that span each block of a row."""

    def rounding(matrix: Tensor) -> Tensor:
        blocks = _blocks(matrix, block or matrix.shape[1])
        high = blocks.amax(1, keepdim=True) if has_offset else blocks.abs().amax(1, keepdim=True)
        low = blocks.amin(1, keepdim=True).clamp_max(0) if has_offset else -high
        step = _nonzero((high - low) / (levels - 1))
        return _matrix((blocks - low).div_(step).round_().mul_(step).add_(low), matrix)

    return rounding


def signed_integers(bits: int, block: int = WHOLE) -> Rounding:
    return grid((1 << bits) - 1, block)


def grouped_int8(bits: int, group: int) -> Rounding:
    """Narrow codes under a scale for each group, which are then decoded to INT8."""
    return lambda matrix: signed_integers(8)(signed_integers(bits, group)(matrix))


def rotated(rounding: Rounding, group: int) -> Rounding:
    return lambda matrix: rotate(rounding(rotate(matrix, group)), group)


def gguf_type(kind: Any) -> Rounding:
    import gguf

    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # The other types are lattice codes and NVFP4. The spare half bit or so of a value goes to its block's scale.
    levels = max(int(2 ** (8 * block_bytes / block_values - 0.5)), 3) - 1 | 1
    approximation = grid(*_GGUF_GRIDS.get(kind.name, (levels, _GGUF_BLOCK, False)))

    def rounding(matrix: Tensor) -> Tensor:
        try:
            codes = gguf.quantize(_blocks(matrix, block_values).numpy(), kind)
        except NotImplementedError:
            return approximation(matrix)
        return _matrix(torch.from_numpy(gguf.dequantize(codes, kind)), matrix)

    return rounding


def _blocks(matrix: Tensor, size: int) -> Tensor:
    """A block may run on into the next row, as in a GGUF tensor that was reshaped to fit."""
    return F.pad(matrix.flatten(), (0, -matrix.numel() % size)).view(-1, size)


def _matrix(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten()[: like.numel()].view(like.shape)


def _nonzero(divisors: Tensor) -> Tensor:
    return divisors.clamp_min(1e-30)
