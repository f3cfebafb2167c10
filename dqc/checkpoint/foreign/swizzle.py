"""Block scales in cuBLAS's swizzled layout, and FP4 codes with the high nibble first, as ComfyUI stores them.

The scales are padded with zeros and cut into tiles of 128 rows by 4 columns. Tiles follow each other row by row, so
any run of 128 rows can be converted by itself. Within a tile, rows r, r + 32, r + 64 and r + 96 lie side by side.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.checkpoint.lazy_tensors import Computed, reshaped
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.kernels import swizzle as scale_tiles

TILE_ROWS, TILE_COLUMNS = 128, 4


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS


def swizzle(scales: Tensor) -> Tensor:
    """One-byte scales [rows, columns] -> `swizzled_shape(rows, columns)`."""
    return scale_tiles.swizzle(scales).view(scales.dtype).view(swizzled_shape(*scales.shape))


def unswizzle(swizzled: Tensor) -> Tensor:
    """The inverse of `swizzle`, with the padding still on."""
    rows, columns = swizzled.shape
    tiles = swizzled.view(torch.uint8).view(rows // TILE_ROWS, columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(rows, columns).view(swizzled.dtype)


def unswizzled(stored: ReadableTensor, rows: int, columns: int) -> ReadableTensor | None:
    """The plain [rows, columns] scales that a file's swizzled ones stand for; None if their number is another."""
    padded = torch.Size(swizzled_shape(rows, columns))
    if stored.numel != padded.numel():
        return None

    def compute(start: int, stop: int) -> Tensor:
        first = start - start % TILE_ROWS
        tiles = reshaped(stored, padded).rows(first, stop + -stop % TILE_ROWS)
        return unswizzle(tiles)[start - first : stop - first, :columns]

    return Computed(stored.path, stored.dtype, (rows, columns), compute)


def swap_nibbles(codes: Tensor) -> Tensor:
    return codes << 4 | codes >> 4
