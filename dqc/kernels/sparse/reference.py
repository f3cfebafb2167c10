"""Attention over chosen blocks in plain torch, one block of queries at a time. It defines the result."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dqc.kernels.sparse.blocks import Blocks
from dqc.kernels.sparse.ordering import BLOCK


def reference_blocks(blocks: Blocks) -> Tensor:
    """[heads, tokens, width], in the blocks' order."""
    heads, count, _ = blocks.chosen.shape
    # The summaries and the context.
    shared = blocks.key.shape[1] // BLOCK - count
    is_listed = torch.cat([blocks.chosen.new_ones(heads, count, shared), blocks.chosen], 2)
    out = blocks.value.new_empty(heads, count, BLOCK, blocks.value.shape[2])
    for head in range(heads):
        queries, keys, values = (
            tokens[head].float().unflatten(0, (-1, BLOCK)) for tokens in (blocks.query, blocks.key, blocks.value)
        )
        shared_bias = blocks.bias[head, : shared * BLOCK].repeat(count, 1)
        shared_bias[:, :count].masked_fill_(blocks.chosen[head], -math.inf)
        for row, query in enumerate(queries * blocks.scale):
            listed = is_listed[head, row].nonzero()[:, 0]
            logits = query @ keys.index_select(0, listed).flatten(0, 1).T
            logits[:, : shared * BLOCK] += shared_bias[row]
            out[head, row] = logits.softmax(1) @ values.index_select(0, listed).flatten(0, 1)
    return out.flatten(1, 2)
