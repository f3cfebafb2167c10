"""Choose the pairs of blocks to compute, and summarize the blocks of keys. Tensors are [heads, tokens, width]."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.kernels.sparse.ordering import BLOCK, block_order, metric_of, sample_of, take

# One token in so many stands for its block when the pairs are scored.
PROBE_STRIDE = 4
PROBES = BLOCK // PROBE_STRIDE
# Logits that vary sum to more than their mean says: by half their variance if they are normal. Real ones gain less,
# and a large variance says little. These three were chosen on two photographs in dinov2-small, and gain 0.6 dB there.
SPREAD_GAIN, MOST_GAIN = 0.25, 1.0
# Of a block's variance for all queries, beside that for one block's mean query.
USUAL_WEIGHT = 0.3
# How many scores are held at once. A CPU wants them in its cache, and a GPU wants few launches.
CPU_SCORES, CARD_SCORES = 1 << 20, 1 << 26


class Context(NamedTuple):
    """The keys that every query sees as they are."""

    key: Tensor
    value: Tensor
    # [tokens], added to their logits.
    bias: Tensor


class Blocks(NamedTuple):
    """A block of queries takes one softmax over its chosen blocks, the other blocks' summaries and the context."""

    # [heads, tokens]: where each query came from.
    order: Tensor
    query: Tensor
    # The summaries, the context, and last the blocks themselves. Each part is padded to whole blocks.
    key: Tensor
    value: Tensor
    # [heads, keys] in FP32, added to the logits. It hides the padding.
    bias: Tensor
    # [heads, blocks of queries, blocks of keys]
    chosen: Tensor
    scale: float


def make_blocks(query: Tensor, key: Tensor, value: Tensor, context: Context, scale: float, share: float) -> Blocks:
    """The tokens must fill whole blocks. A head's result does not depend on the other heads."""
    dtype = query.dtype
    # A softmax cannot see K's mean, and beside a large one a summary would round badly in 16 bits.
    key_mean = key.mean(1, keepdim=True, dtype=torch.float32)
    centred = key - key_mean
    order = block_order(query.float(), centred)
    query, key, value = take(query, order), take(centred, order), take(value, order)
    probes = query[:, ::PROBE_STRIDE].float() * scale
    mean_query = probes.mean(1, keepdim=True)
    summary_keys, summary_values, summary_bias = _summaries(mean_query, key, value.float())
    # A summary is right for the mean query, so what matters is how the others depart from that.
    departures, probe_keys = probes - mean_query, key[:, ::PROBE_STRIDE]
    logit_variances = _variances(probe_keys @ metric_of(sample_of(departures)))
    summary_bias += (SPREAD_GAIN * logit_variances).clamp_max(MOST_GAIN)
    # A summary's squared error is about its mass, times the variances of the block's logits and of its values.
    errors = _masses(probes, summary_keys, summary_bias)
    heaviest = errors.argmax(2, keepdim=True)
    errors *= _pair_variances(departures, probe_keys).lerp_(logit_variances[:, None], USUAL_WEIGHT)
    errors *= _variances(value[:, ::PROBE_STRIDE].float())[:, None]
    return Blocks(
        order,
        query,
        torch.cat([_padded(part.to(dtype)) for part in (summary_keys, context.key - key_mean, key)], 1),
        torch.cat([_padded(part.to(dtype)) for part in (summary_values, context.value, value)], 1),
        _bias(summary_bias, context.bias, key.shape[1]),
        _choose(errors, heaviest, share),
        scale,
    )


def whole_blocks(tokens: int) -> int:
    """How many blocks hold so many tokens."""
    return -(-tokens // BLOCK)


def overhead(blocks: int) -> float:
    """What summaries and scoring cost, as a share of exact attention. Scoring takes two products, as that does."""
    return whole_blocks(blocks) / blocks + 1 / (PROBE_STRIDE * BLOCK)


def _summaries(mean_query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A key, a value and a bias for each block, with which the mean query gets just what the whole block gives it."""
    logits = (mean_query @ key.mT).view(len(key), -1, 1, BLOCK)
    weights = logits.softmax(3)
    keys, values = (weights @ tokens.unflatten(1, (-1, BLOCK)) for tokens in (key, value))
    return keys[:, :, 0], values[:, :, 0], torch.special.entr(weights).sum((2, 3))


def _masses(probes: Tensor, summary_keys: Tensor, summary_bias: Tensor) -> Tensor:
    """[heads, blocks, blocks]: the mean square of the share of a query's attention that a block of keys gets."""
    masses = []
    for rows in _in_pieces(probes):
        shares = torch.baddbmm(summary_bias[:, None], rows, summary_keys.mT).softmax(2)
        masses.append(shares.square_().unflatten(1, (-1, PROBES)).mean(2))
    return torch.cat(masses, 1)


def _pair_variances(probes: Tensor, probe_keys: Tensor) -> Tensor:
    """[heads, blocks, blocks]: of the logits that a block's mean query gives a block of keys."""
    mean_queries = probes.unflatten(1, (-1, PROBES)).mean(2)
    logits = (mean_queries @ _deviations(keys).flatten(1, 2).mT for keys in _in_pieces(probe_keys))
    return torch.cat([piece.square_().unflatten(2, (-1, PROBES)).sum(3) for piece in logits], 2) / (PROBES - 1)


def _variances(probes: Tensor) -> Tensor:
    """[heads, blocks], summed over the channels."""
    return _deviations(probes).square_().sum((2, 3)) / (PROBES - 1)


def _deviations(probes: Tensor) -> Tensor:
    blocks = probes.unflatten(1, (-1, PROBES))
    return blocks - blocks.mean(2, keepdim=True)


def _in_pieces(probes: Tensor) -> tuple[Tensor, ...]:
    """Of whole blocks, each small enough to be scored against every block."""
    heads, count, _ = probes.shape
    blocks = (CPU_SCORES if probes.is_cpu else CARD_SCORES) // (heads * count)
    return probes.split(max(blocks, 1) * PROBES, 1)


def _choose(errors: Tensor, heaviest: Tensor, share: float) -> Tensor:
    """The pairs whose summaries would be most wrong. A row always has its own block, and the one that it sees most."""
    heads, blocks, _ = errors.shape
    errors.scatter_(2, heaviest, math.inf)
    errors.diagonal(dim1=1, dim2=2).fill_(math.inf)
    count = min(max(int((share - overhead(blocks)) * blocks**2), 2 * blocks), blocks**2)
    pairs = errors.flatten(1).topk(count, sorted=False).indices
    chosen = torch.zeros(heads, blocks**2, dtype=torch.bool, device=errors.device)
    return chosen.scatter_(1, pairs, True).view(heads, blocks, blocks)


def _padded(tokens: Tensor) -> Tensor:
    missing = -tokens.shape[1] % BLOCK
    return F.pad(tokens, (0, 0, 0, missing)) if missing else tokens


def _bias(summary_bias: Tensor, context_bias: Tensor, tokens: int) -> Tensor:
    parts = summary_bias, context_bias.expand(len(summary_bias), -1)
    padded = [F.pad(part, (0, -part.shape[1] % BLOCK), value=-math.inf) for part in parts]
    return F.pad(torch.cat(padded, 1), (0, tokens))
