"""Choose what runs a quantized attention: the Triton kernel, if it passes its check and beats exact attention.

A CPU runs the reference, which is slower than exact attention but predicts a GPU's picture.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.attention_check import LENGTHS, AttentionProblem, Race, exact_attention, race
from dqc.io.cache import Cache
from dqc.kernels.attention import reference_attention
from dqc.kernels.operator import operator

logger = logging.getLogger(__name__)

REFERENCE, TRITON, EXACT = "reference (emulated)", "triton_attention (native)", "exact attention"
_racing = threading.Lock()
# For the plan: what has run so far, by mode and device.
_used: defaultdict[tuple[str, torch.device], set[str]] = defaultdict(set)


def _empty(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, mode: str
) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@operator(_empty)
def quantized_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, mode: str
) -> Tensor:
    """As `reference_attention`. The choice is made in here, so a compiled graph serves every length."""
    operands = query, key, value, mask, is_causal, scale
    if query.device.type == "cpu":
        with torch.autocast("cpu", enabled=False):
            return reference_attention(*operands, mode)
    masking = None if mask is None else (mask.dtype, mask.shape[2] > 1)
    problem = AttentionProblem(mode, query.dtype, query.device, query.shape[3], value.shape[3], masking, is_causal)
    if (tiling := _choose(problem, _length_class(query.shape[2]), _length_class(key.shape[2]))) is None:
        return exact_attention(*operands)
    from dqc.kernels.gpu.attention import triton_attention

    return triton_attention(*operands, mode, problem.tilings[tiling])


def kernel_label(mode: str, dtype: torch.dtype, device: torch.device) -> str:
    """What has run this mode on the device, or else what is likely to."""
    if device.type == "cpu":
        return REFERENCE
    likely = EXACT if AttentionProblem(mode, dtype, device, 128, 128).refusal() else TRITON
    return ", ".join(sorted(_used.get((mode, device), [likely])))


def _length_class(length: int) -> int:
    return next((place for place, limit in enumerate(LENGTHS) if length < 2 * limit), len(LENGTHS) - 1)


@cache
def _choose(problem: AttentionProblem, queries: int, keys: int) -> int | None:
    """The number of the tiling for these length classes, or None for exact attention."""
    tiling = None
    if why := problem.refusal():
        why = f"its kernel {why}"
    elif (result := _race(problem)).fault:
        why = f"its kernel failed the check: {result.fault}"
    elif (tiling := result.winners[queries][keys]) is None:
        why = f"that is faster for about {LENGTHS[queries]} queries and {LENGTHS[keys]} keys"
    if why:
        logger.warning("attention: %s runs as exact attention on %s, because %s.", problem.mode, problem.device, why)
    _used[problem.mode, problem.device].add(EXACT if why else TRITON)
    return tiling


@cache
def _race(problem: AttentionProblem) -> Race:
    """All lengths are raced at once, so that a new resolution never stalls a server."""
    key = hardware.describe(problem.device), torch.__version__, repr(problem)
    with _racing:
        fields: list[Any] = Cache.named("backends").remember(key, lambda: list(race(problem)))
    return Race(*fields)
