"""Block scales in the swizzled layout that cuBLAS reads."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F

# Storage -> where in it the scales lie -> (their version, the swizzled copy). A copy goes when its weight is offloaded.
_copies: WeakKeyDictionary[Any, dict[tuple[Any, ...], tuple[int, Tensor]]] = WeakKeyDictionary()


def swizzle(scales: Tensor) -> Tensor:
    """Flat, in tiles of 128 rows × 4 blocks, each stored as [32 rows, 4 groups of rows, 4 blocks]."""
    padded = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -scales.shape[0] % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    dtype = torch.float8_e8m0fnu if scales.dtype == torch.uint8 else scales.dtype
    return tiles.permute(0, 3, 2, 1, 4).reshape(-1).view(dtype)


def swizzled_if_kept(scales: Tensor) -> Tensor:
    """A weight's scales, swizzled once for each time they are written, or as they are where a write could be missed.

    That is so in a compiled or recorded graph, which would hold on to the copy, and for an inference tensor.
    """
    if torch.compiler.is_compiling() or type(scales) is not Tensor or scales.is_inference():
        return scales
    if scales.is_cuda and torch.cuda.is_current_stream_capturing():
        return scales
    copies, place = _copies.setdefault(scales.untyped_storage(), {}), (scales.storage_offset(), scales.shape)
    if place not in copies or copies[place][0] != scales._version:
        copies[place] = scales._version, swizzle(scales)
    return copies[place][1]
