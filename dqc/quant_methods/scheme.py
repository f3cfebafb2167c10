"""One way to quantize a matrix: an element format, a scale format, and the block that shares a scale."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods import int8, trellis
from dqc.quant_methods.element import ELEMENTS
from dqc.quant_methods.rotation import GROUPS, rotate
from dqc.quant_methods.scales import SCALES
from dqc.quant_methods.trellis_code import RING, TRELLIS_CODES, TrellisCode

# As a block's height or width: the matrix's whole height or width.
WHOLE = 0


@dataclass(frozen=True)
class Scheme:
    """Rows are output channels for a weight and tokens for an activation. Edge blocks may be partial."""

    # A format for single values, or a trellis code, which is for weights only.
    element: str
    scale: str
    block_rows: int
    block_columns: int
    # The height and width of a larger block, whose FP32 scale multiplies those of the blocks in it.
    outer_block: tuple[int, int] | None = None
    # The matrix is first rotated, in groups of up to this many columns, and stays so when dequantized.
    rotation: int = 0

    def __post_init__(self) -> None:
        is_by_row = (self.scale, self.block_rows, self.block_columns) == ("fp32", 1, WHOLE)
        is_known = self.element in ELEMENTS or (self.element in TRELLIS_CODES and is_by_row)
        is_sound = is_known and self.scale in SCALES and self.rotation in (0, *GROUPS)
        if not is_sound or not 0 <= self.block_rows < 1 << 16 or not 0 <= self.block_columns < 1 << 16:
            raise ValueError(f"unknown scheme {self}")
        if self.outer_block is not None:
            height, width = self.outer_block
            nests = self.block_rows == 1 and self.block_columns and 0 <= width < 1 << 16
            if not nests or height not in (WHOLE, 1) or width % self.block_columns:
                raise ValueError(f"the blocks of {self} do not nest")

    @property
    def trellis(self) -> TrellisCode | None:
        return TRELLIS_CODES.get(self.element)

    @property
    def decoded(self) -> Scheme:
        """What a matmul is given: a trellis code's values are INT8."""
        return self if self.trellis is None else Scheme(int8.INT8.name, "fp32", 1, WHOLE, None, self.rotation)

    @property
    def is_rotated_by_default(self) -> bool:
        """INT8 spaces its values evenly, so one outlier would coarsen a whole row."""
        return self.decoded.element == int8.INT8.name

    @property
    def holds_fp8(self) -> bool:
        """In its codes or its scales."""
        return torch.float8_e4m3fn in (ELEMENTS[self.decoded.element].dtype, SCALES[self.scale].dtype)

    @property
    def column_unit(self) -> int:
        """The codes can be cut at multiples of this many columns."""
        return RING if self.trellis else 8 // math.gcd(8, self.bits)

    @property
    def bits(self) -> int:
        """Of each value's code, without the scales."""
        return (self.trellis or ELEMENTS[self.element]).bits

    @property
    def is_per_tensor(self) -> bool:
        return self.block_rows == WHOLE and self.block_columns == WHOLE

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one FP32 scale, the only one or the outer one, covers the whole matrix."""
        return self.is_per_tensor or self.outer_block == (WHOLE, WHOLE)

    @property
    def scales_factor_out(self) -> bool:
        """Whether the scales are constant along a row, so that they can be applied after a matmul."""
        return self.block_columns == WHOLE and self.block_rows in (WHOLE, 1)

    def quantize(self, matrix: Tensor, amax: Tensor | None = None) -> Quantized:
        """`amax` is the largest magnitude of the whole, once rotated, if `matrix` is only a part of it."""
        if self.trellis is not None:
            return Quantized(self, *trellis.quantize_rows(self.trellis, rotate(matrix, self.rotation)), matrix.shape[1])
        normalized, stored_scales, outer_scales = self._normalize(matrix, amax)
        codes = ELEMENTS[self.element].encode(_join(normalized, *matrix.shape))
        return Quantized(self, _materialized(codes), stored_scales, matrix.shape[1], outer_scales)

    def fake_quantize(self, matrix: Tensor) -> Tensor:
        """The values of `quantize(matrix).dequantize()`, without making the codes."""
        if self.trellis is not None:
            return self.quantize(matrix).dequantize()
        normalized, stored_scales, outer_scales = self._normalize(matrix, None)
        rounded = ELEMENTS[self.element].round_(normalized)
        return _materialized(_join(rounded.mul_(self.multipliers(stored_scales, outer_scales)), *matrix.shape))

    def empty(self, rows: int, columns: int, device: torch.device | str) -> Quantized:
        def grid(height: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(_count(rows, height), _count(columns, width), dtype=dtype, device=device)

        dtype = torch.uint8 if self.trellis else ELEMENTS[self.element].dtype
        codes = torch.empty(rows, _count(columns * self.bits, 8), dtype=dtype, device=device)
        stored_scales = grid(self.block_rows, self.block_columns, SCALES[self.scale].dtype)
        outer_scales = None if self.outer_block is None else grid(*self.outer_block, torch.float32)
        return Quantized(self, codes, stored_scales, columns, outer_scales)

    def split(self, matrix: Tensor) -> Tensor:
        return _split(matrix, self.block_rows, self.block_columns)

    def multipliers(self, stored_scales: Tensor, outer_scales: Tensor | None = None) -> Tensor:
        """The scales as FP32, shaped to multiply the result of `split`."""
        values = SCALES[self.scale].decode(stored_scales)
        if outer_scales is not None:
            values = values * self._spread(outer_scales, values.shape[1])
        return values[:, None, :, None]

    def fp32_scales(self, maxima: Tensor) -> Tensor:
        """From the largest magnitudes that they cover: the only scales, or the outer ones."""
        return SCALES["fp32"].encode(maxima, ELEMENTS[self.element].largest * SCALES[self.scale].top)

    def _normalize(self, matrix: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        blocks = self.split(rotate(matrix, self.rotation))
        stored_scales, outer_scales = self._scales(blocks.abs().amax(dim=(1, 3)), amax)
        if SCALES[self.scale].neighbours:
            stored_scales = self._least_error(blocks, stored_scales, outer_scales)
        return blocks / _nonzero(self.multipliers(stored_scales, outer_scales)), stored_scales, outer_scales

    def _scales(self, maxima: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor | None]:
        scale, largest = SCALES[self.scale], ELEMENTS[self.element].largest
        if self.outer_block is None:
            if scale.dtype == torch.float32:
                return self.fp32_scales(maxima if amax is None else amax), None
            return scale.encode(maxima, largest), None
        if amax is None:
            amax = _split(maxima, self.outer_block[0], self.outer_block[1] // self.block_columns).amax(dim=(1, 3))
        outer_scales = self.fp32_scales(amax)
        # Without the clamp, a last bit of rounding could double the largest block's scale.
        relative = (maxima / self._spread(outer_scales, maxima.shape[1])).clamp_max_(largest * scale.top)
        return scale.encode(relative.add_(maxima * 0), largest), outer_scales

    def _least_error(self, blocks: Tensor, first: Tensor, outer_scales: Tensor | None) -> Tensor:
        scale, unit = SCALES[self.scale], _nonzero(self.multipliers(first, outer_scales))
        normalized = blocks / unit  # So that the squares neither overflow nor vanish.

        def error(candidate: Tensor) -> Tensor:
            ratio = self.multipliers(candidate, outer_scales) / unit
            rounded = ELEMENTS[self.element].round_(normalized / ratio).mul_(ratio)
            return rounded.sub_(normalized).square_().sum(dim=(1, 3))

        best, least = first.view(torch.uint8), error(first)
        for step in scale.neighbours:
            candidate = scale.neighbour(first, step)
            is_better = (own := error(candidate)) < least
            best, least = torch.where(is_better, candidate.view(torch.uint8), best), torch.where(is_better, own, least)
        return best.view(scale.dtype)

    def _spread(self, outer_scales: Tensor, across: int) -> Tensor:
        assert self.outer_block is not None
        if self.outer_block[1] == WHOLE:
            return outer_scales
        block = torch.arange(across, device=outer_scales.device)
        return outer_scales[:, block // (self.outer_block[1] // self.block_columns)]


@dataclass(frozen=True, eq=False)
class StaticScheme(Scheme):
    """A scheme whose tensor scale was calibrated, and does not follow the values. Larger ones saturate."""

    tensor_scale: Tensor | None = None

    def fp32_scales(self, maxima: Tensor) -> Tensor:
        assert self.tensor_scale is not None
        # If neither a code nor a block's own scale can be NaN, this scale must carry it.
        is_carried = ELEMENTS[self.element].has_nan or self.outer_block is not None
        return self.tensor_scale if is_carried else self.tensor_scale + maxima * 0

    def _normalize(self, matrix: Tensor, amax: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        return super()._normalize(matrix + matrix * 0, amax)  # Infinity becomes NaN, or it would saturate too.


@dataclass  # Not frozen, which would make it four times as slow to build, twice in each call of a layer.
class Quantized:
    """A quantized matrix in its true dtypes: each value is its decoded code times its blocks' decoded scales."""

    scheme: Scheme
    codes: Tensor  # [rows, ceil(columns × bits / 8)]
    scales: Tensor  # [blocks down, blocks across]
    columns: int
    outer_scales: Tensor | None = None

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def multipliers(self) -> Tensor:
        return self.scheme.multipliers(self.scales, self.outer_scales)

    @property
    def single_scales(self) -> Tensor:
        """One FP32 or E8M0 scale for each block, for kernels that know no other kind."""
        return self.scales if self.outer_scales is None else self.multipliers[:, 0, :, 0]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if (code := self.scheme.trellis) is not None:
            return narrow_to(code.decode(self.codes, self.scales, self.columns).float().mul_(self.scales), dtype)
        values = ELEMENTS[self.scheme.element].decode(self.codes)[:, : self.columns]
        blocks = self.scheme.split(values).mul_(self.multipliers)
        return narrow_to(_join(blocks, self.rows, self.columns), dtype)

    def row_slice(self, start: int, stop: int) -> Quantized:
        """A view of some rows. `start` must be the first row of a block."""

        def rows_of(grid: Tensor, height: int) -> Tensor:
            return grid[start // height : _count(stop, height)] if height else grid

        scheme, outer = self.scheme, self.outer_scales
        outer = None if outer is None or scheme.outer_block is None else rows_of(outer, scheme.outer_block[0])
        return Quantized(scheme, self.codes[start:stop], rows_of(self.scales, scheme.block_rows), self.columns, outer)


def narrow_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast FP32 to `dtype`. Finite values saturate in FP16, so that rounding alone makes no infinity."""
    if dtype == torch.float16:
        values = torch.where(values.isinf(), values, values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max))
    return values if values.dtype == dtype else values.to(dtype)


def _count(length: int, block: int) -> int:
    return 1 if block == WHOLE else (length + block - 1) // block


def _nonzero(divisors: Tensor) -> Tensor:
    """Where subnormals are flushed, the scale of a zero block can read as 0."""
    return divisors.masked_fill(divisors == 0, 1)


def _split(matrix: Tensor, block_rows: int, block_columns: int) -> Tensor:
    """[rows, columns] -> [blocks down, block rows, blocks across, block columns], padded with zeros."""
    rows, columns = matrix.shape
    height, width = block_rows or rows, block_columns or columns
    down, across = _count(rows, block_rows), _count(columns, block_columns)
    if block_rows > 1 or across * width != columns:
        matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return matrix.reshape(down, height, across, width)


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
