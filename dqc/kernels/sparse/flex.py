"""Attention over chosen blocks by torch's FlexAttention, compiled once for all lengths and numbers of heads."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dqc.kernels.sparse.blocks import Blocks, whole_blocks
from dqc.kernels.sparse.ordering import BLOCK

# A table's size is a multiple of this. One holds the pairs of blocks of three heads of 290,000 tokens.
TABLE_BYTES = 1 << 26


def flex_blocks(blocks: Blocks, warps: int = 4) -> Tensor:
    """As `reference_blocks`. `warps` is for a GPU."""
    tensors = arguments_for(blocks)
    mark_lengths(tensors)
    kind = blocks.query.device, blocks.query.dtype, blocks.query.shape[2], blocks.value.shape[2], blocks.scale, warps
    return _compiled(*kind)(*tensors, blocks.scale, warps)[:, 0]


def arguments_for(blocks: Blocks) -> list[Tensor]:
    """Heads take the place of the batch, since FlexAttention compiles for each number of heads."""
    heads, count, _ = blocks.chosen.shape
    columns, summary_columns = blocks.key.shape[1] // BLOCK, whole_blocks(count)
    # The summaries' blocks are masked, and the others are full.
    is_full = F.pad(blocks.chosen, (columns - count, 0), value=True)
    is_full[:, :, :summary_columns] = False
    full_counts = is_full.sum(2, dtype=torch.int32)
    full_lists = is_full.to(torch.uint8).argsort(dim=2, descending=True, stable=True).int()
    masked_counts = torch.full_like(full_counts, summary_columns)
    masked_lists = torch.arange(columns, dtype=torch.int32, device=is_full.device).repeat(heads, count, 1)
    is_summarized = F.pad(~blocks.chosen, (0, -count % BLOCK))

    sized = blocks.query, blocks.key, blocks.value, masked_counts, masked_lists, full_counts, full_lists
    strides = [full_counts.new_full((), stride) for stride in (blocks.bias.stride(0), *is_summarized.stride()[:2])]
    return [*(tensor.unsqueeze(1) for tensor in sized), _table(blocks.bias), _table(is_summarized), *strides]


def mark_lengths(arguments: list[Tensor]) -> None:
    """All that differs between calls: the heads, and the numbers of tokens and of blocks."""
    for tensor in arguments:
        if tensor.ndim > 2:
            is_list = tensor.ndim == 4 and not tensor.is_floating_point()
            torch._dynamo.maybe_mark_dynamic(tensor, (0, 2, 3) if is_list else (0, 2))


def _table(values: Tensor) -> Tensor:
    """Flat, and of one size for all lengths: torch's C++ garbles the names of a captured tensor's dynamic sizes."""
    room = TABLE_BYTES // values.itemsize
    table = values.new_empty(-(-values.numel() // room) * room)
    table[: values.numel()] = values.flatten()
    return table


def _attend(
    query: Tensor, key: Tensor, value: Tensor,
    masked_counts: Tensor, masked_lists: Tensor, full_counts: Tensor, full_lists: Tensor,
    bias: Tensor, is_summarized: Tensor, bias_stride: Tensor, head_stride: Tensor, row_stride: Tensor,
    scale: float, warps: int,
) -> Tensor:  # fmt: skip
    def add_bias(score: Tensor, head: Tensor, unused: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return score + bias[head * bias_stride + column]

    def is_seen(head: Tensor, unused: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return is_summarized[head * head_stride + row // BLOCK * row_stride + column]

    lists, lengths = (masked_counts, masked_lists, full_counts, full_lists), (query.shape[2], key.shape[2])
    mask = BlockMask.from_kv_blocks(*lists, BLOCK, is_seen, lengths, compute_q_blocks=False)
    # Inductor cannot see that dynamic lengths are whole blocks, and would check each load's bounds.
    options: Any = {"BLOCK_M": BLOCK, "BLOCK_N": BLOCK, "IS_DIVISIBLE": True, "num_warps": warps}
    return flex_attention(query, key, value, add_bias, mask, scale, kernel_options=options)


@cache
def _compiled(*kind: object) -> Callable[..., Tensor]:
    """Each kind gets a copy of the code, since Dynamo keeps only eight graphs on one."""
    copy = types.FunctionType(_attend.__code__.replace(), globals())
    return torch.compile(copy, dynamic=False, fullgraph=True, options={"assert_indirect_indexing": False})
