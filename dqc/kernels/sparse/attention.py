"""Sparse self-attention from end to end, around a kernel that attends over chosen blocks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.kernels.sparse.blocks import Blocks, Context, make_blocks
from dqc.kernels.sparse.tokens import Split, split_tokens

# Heads are taken in groups of about so many tokens in all, which bounds the copies that are made of them.
CPU_TOKENS, CARD_TOKENS = 1 << 16, 1 << 19


class Sparsity(NamedTuple):
    # Of the work that exact attention does among the picture's tokens.
    share: float
    # It broadcasts to [batch, tokens], and is on the CPU. False marks text, sound and conditioning.
    is_picture: Tensor

    @property
    def work(self) -> float:
        """As a share of all of exact attention's."""
        return 1 - (1 - self.share) * self.is_picture.float().mean().item() ** 2


def block_sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, sparsity: Sparsity,
    kernel: Callable[[Blocks], Tensor],
) -> Tensor:  # fmt: skip
    """Operands are [batch, heads, tokens, width], and the mask broadcasts. Returns [batch, tokens, heads, width]."""
    batch, heads, tokens, _ = query.shape
    out = query.new_empty(batch, tokens, heads, value.shape[3])
    if (repeats := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    masks = [None] * batch if mask is None else mask.expand(batch, -1, -1, -1)
    # A compiled kernel then meets one kind of tensor, whatever mode the caller is in.
    with torch.inference_mode():
        for sample, is_picture in enumerate(sparsity.is_picture.expand(batch, tokens)):
            operands, sample_out = (query[sample], key[sample], value[sample]), out[sample].transpose(0, 1)
            split = split_tokens(is_picture, masks[sample], query.device)
            if len(split.exact):
                sample_out[:, split.exact] = _exact_rows(*operands, masks[sample], scale, split.exact)
            for group in _head_groups(heads, tokens, query.is_cpu) if len(split.sparse) else ():
                blocks = _blocks([tensor[group] for tensor in operands], split, scale, sparsity.share)
                group_heads = torch.arange(group.start, group.stop, device=query.device)[:, None]
                sample_out[group_heads, split.sparse[blocks.order]] = kernel(blocks)
    return out


def _exact_rows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, rows: Tensor) -> Tensor:
    if mask is not None:
        mask = (mask[:, rows] if mask.shape[1] > 1 else mask)[None]
    return F.scaled_dot_product_attention(query[None, :, rows], key[None], value[None], mask, scale=scale)[0]


def _head_groups(heads: int, tokens: int, is_cpu: bool) -> list[slice]:
    """None is of one head, if there are more: a compiled kernel would take that for a case of its own."""
    size = max((CPU_TOKENS if is_cpu else CARD_TOKENS) // tokens, 2)
    groups = max(heads // size, 1)
    return [slice(*bounds) for bounds in pairwise(heads * group // groups for group in range(groups + 1))]


def _blocks(operands: list[Tensor], split: Split, scale: float, share: float) -> Blocks:
    query, key, value = operands
    context = Context(key[:, split.context], value[:, split.context], split.context_bias)
    query, key, value = (tensor.index_select(1, split.sparse) for tensor in operands)
    return make_blocks(query, key, value, context, scale, share)
