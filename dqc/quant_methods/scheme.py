"""One way to quantize a matrix: an element format, a scale format, and the block that shares a scale."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods import fp4, fp8, int8, scales

ELEMENTS = {"int8": int8.INT8, "e4m3": fp8.E4M3, "e2m1": fp4.E2M1}
SCALES = {"fp32": scales.FP32, "e8m0_up": scales.E8M0_UP, "e8m0_floor": scales.E8M0_FLOOR}
# As a block's height or width: the matrix's whole height or width.
WHOLE = 0


@dataclass(frozen=True)
class Scheme:
    """Rows are output channels for a weight and tokens for an activation. Edge blocks may be partial."""

    element: str
    scale: str
    block_rows: int
    block_columns: int

    def __post_init__(self) -> None:
        if self.element not in ELEMENTS or self.scale not in SCALES or min(self.block_rows, self.block_columns) < 0:
            raise ValueError(f"unknown scheme {self}")

    @property
    def is_per_tensor(self) -> bool:
        return self.block_rows == WHOLE and self.block_columns == WHOLE

    @property
    def scales_factor_out(self) -> bool:
        """Whether the scales are constant along a row, so that they can be applied after a matmul."""
        return self.block_columns == WHOLE and self.block_rows in (WHOLE, 1)

    def quantize(self, matrix: Tensor, amax: Tensor | None = None) -> Quantized:
        """`amax`, if given, stands in for the blocks' own largest magnitudes."""
        normalized, stored_scales = self._normalize(matrix, amax)
        codes = ELEMENTS[self.element].encode(_join(normalized, *matrix.shape))
        return Quantized(self, _materialized(codes), stored_scales, matrix.shape[1])

    def round_trip(self, matrix: Tensor) -> Tensor:
        """The values of `quantize(matrix).dequantize()`, without making the codes."""
        normalized, stored_scales = self._normalize(matrix, None)
        rounded = ELEMENTS[self.element].round_(normalized)
        return _materialized(_join(rounded.mul_(self.multipliers(stored_scales)), *matrix.shape))

    def empty(self, rows: int, columns: int, device: torch.device | str) -> Quantized:
        element = ELEMENTS[self.element]
        codes = torch.empty(rows, _count(columns, element.values_per_byte), dtype=element.dtype, device=device)
        grid = _count(rows, self.block_rows), _count(columns, self.block_columns)
        return Quantized(self, codes, torch.empty(grid, dtype=SCALES[self.scale].dtype, device=device), columns)

    def split(self, matrix: Tensor) -> Tensor:
        """[rows, columns] -> [blocks down, block rows, blocks across, block columns], padded with zeros."""
        rows, columns = matrix.shape
        height, width = self.block_rows or rows, self.block_columns or columns
        down, across = _count(rows, self.block_rows), _count(columns, self.block_columns)
        if self.block_rows > 1 or across * width != columns:
            matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
        return matrix.reshape(down, height, across, width)

    def multipliers(self, stored_scales: Tensor) -> Tensor:
        """The scales as FP32, shaped to multiply the result of `split`."""
        return SCALES[self.scale].decode(stored_scales)[:, None, :, None]

    def _normalize(self, matrix: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor]:
        blocks = self.split(matrix.float())
        if amax is None:
            amax = blocks.abs().amax(dim=(1, 3))
        stored_scales = SCALES[self.scale].encode(amax, ELEMENTS[self.element].largest)
        # Where subnormals are flushed, the E8M0 scale of a zero block reads as 0.
        divisors = self.multipliers(stored_scales)
        return blocks / divisors.masked_fill(divisors == 0, 1), stored_scales


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix in its true dtypes: each value is its decoded code times its block's decoded scale."""

    scheme: Scheme
    codes: Tensor  # [rows, columns / values per byte]
    scales: Tensor  # [blocks down, blocks across]
    columns: int

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = ELEMENTS[self.scheme.element].decode(self.codes)[:, : self.columns]
        blocks = self.scheme.split(values).mul_(self.scheme.multipliers(self.scales))
        return narrow_to(_join(blocks, self.rows, self.columns), dtype)

    def row_slice(self, start: int, stop: int) -> Quantized:
        """A view of some rows. `start` must be the first row of a block."""
        height = self.scheme.block_rows
        stored_scales = self.scales[start // height : _count(stop, height)] if height else self.scales
        return Quantized(self.scheme, self.codes[start:stop], stored_scales, self.columns)


def narrow_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast FP32 to `dtype`. FP16 saturates: rounding alone must not turn a value near 65504 into infinity."""
    if dtype == torch.float16:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


def _count(length: int, block: int) -> int:
    return 1 if block == WHOLE else (length + block - 1) // block


def _join(blocks: Tensor, rows: int, columns: int) -> Tensor:
    down, height, across, width = blocks.shape
    if across * width == columns and down * height == rows:
        return blocks.reshape(rows, columns)
    # Fused with the slice, Inductor's CPU loop would cover whole blocks only and leave the last columns unwritten.
    return _materialized(blocks).view(down * height, across * width)[:rows, :columns].contiguous()


def _materialized(tensor: Tensor) -> Tensor:
    """Contiguous, with the usual strides even where a size is 1, without which oneDNN's INT8 sums are wrong.

    The compiler writes such a tensor out once, however many layers read it.
    """
    strides = [1]
    for size in tensor.shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return tensor.contiguous().as_strided(tensor.shape, strides)
