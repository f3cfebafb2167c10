"""Which of a sample's tokens may be summarized. All others stay exact, both as queries and as keys."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.kernels.sparse.ordering import BLOCK

# With fewer there is nothing to choose.
LEAST_BLOCKS = 4
# A bias below this is meant to hide its key.
HIDING = -1000
# How many of a mask's values are compared at once.
CHUNK = 1 << 26


class Split(NamedTuple):
    """Places in the sequence."""

    # Whole blocks.
    sparse: Tensor
    exact: Tensor
    # The exact keys that the sparse queries see, and what is added to their logits.
    context: Tensor
    context_bias: Tensor


def split_tokens(is_picture: Tensor, mask: Tensor | None, device: torch.device) -> Split:
    """`is_picture` is [tokens], on the CPU. The mask broadcasts to [heads, tokens, tokens].

    A token stays exact if the mask treats it otherwise than the picture's middle token, as a query or as a key.
    """
    is_sparse, bias = is_picture.clone(), torch.zeros_like(is_picture, dtype=torch.float32)
    if mask is not None and is_picture.any():
        places = is_picture.nonzero()[:, 0]
        bias, has_usual_row = _usual_row(mask.expand(-1, -1, len(is_picture)), int(places[len(places) // 2]))
        level = bias[is_picture].max()
        is_sparse &= has_usual_row & (bias == level) & (level > HIDING)
        bias = bias - level
    places = is_sparse.nonzero()[:, 0]
    blocks = len(places) // BLOCK
    kept = blocks * BLOCK if blocks >= LEAST_BLOCKS else 0
    is_sparse[places[kept:]] = False
    exact = (~is_sparse).nonzero()[:, 0]
    context = exact[bias[exact] != -math.inf]
    return Split(*(part.to(device, non_blocking=True) for part in (places[:kept], exact, context, bias[context])))


def _usual_row(mask: Tensor, token: int) -> tuple[Tensor, Tensor]:
    """That query's row as a bias, and which queries have the same row in every head. Both are on the CPU."""
    heads, rows, columns = mask.shape
    row = mask[0, token % rows]
    pieces = mask.split(max(CHUNK // (heads * columns), 1), 1)
    is_same = torch.cat([(piece == row).all(2).all(0) for piece in pieces])
    bias = torch.where(row, 0.0, -math.inf) if row.dtype == torch.bool else row
    return bias.float().cpu(), is_same.cpu()
