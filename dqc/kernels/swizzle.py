"""One-byte block scales in the layout that cuBLAS reads.

They are padded with zeros to tiles of 128 rows × 4 blocks, each stored as [32 rows, 4 groups of rows, 4 blocks].
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

TILE_ROWS, TILE_BLOCKS = 128, 4


def swizzle(scales: Tensor) -> Tensor:
    """[rows, blocks] -> flat bytes."""
    (rows, blocks), raw = scales.shape, scales.view(torch.uint8)
    if rows % TILE_ROWS or blocks % TILE_BLOCKS:
        raw = F.pad(raw, (0, -blocks % TILE_BLOCKS, 0, -rows % TILE_ROWS))
    return raw.reshape(-1, 4, 32, raw.shape[1] // TILE_BLOCKS, TILE_BLOCKS).transpose(1, 3).reshape(-1)


def unswizzle(tiles: Tensor, rows: int, blocks: int) -> Tensor:
    """The inverse of `swizzle`, as bytes."""
    width = _rounded_up(blocks, TILE_BLOCKS)
    padded = tiles.view(-1, width // TILE_BLOCKS, 32, 4, TILE_BLOCKS).transpose(1, 3).reshape(-1, width)
    return padded[:rows, :blocks]


def empty_tiles(rows: int, blocks: int, device: torch.device) -> Tensor:
    """It asks nothing about `rows`, which may be symbolic."""
    size = _rounded_up(rows, TILE_ROWS) * _rounded_up(blocks, TILE_BLOCKS)
    return torch.empty(size, dtype=torch.uint8, device=device)


def zero_padding(tiles: Tensor, rows: int, blocks: int) -> None:
    """Before a kernel writes the scales alone. cuBLAS multiplies by the padding too, where a NaN would spread."""
    if blocks % TILE_BLOCKS:
        tiles.zero_()
    elif rows % TILE_ROWS:
        tiles[-TILE_ROWS * blocks :].zero_()


def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
