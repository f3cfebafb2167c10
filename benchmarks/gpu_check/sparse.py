"""Check and time sparse attention's kernels at Wan's length, ordering and choosing included, beside exact attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_check.failures import noting_failure
from benchmarks.gpu_check.kernels import ATTENTIONS
from benchmarks.gpu_check.results import Row
from dqc.backends import attention
from dqc.backends.attention.problem import SPARSE, AttentionProblem, exact_attention, fault, usual_operands
from dqc.backends.hardware import best_device
from dqc.backends.timing import time_in_turns
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention

SHARE, TARGET = 0.25, 2.5
# (heads, tokens)
TOY = 2, 300


def sparse_attentions(toy: bool) -> Iterator[Row]:
    device, width = best_device(), attention.USUAL_WIDTH
    problem = AttentionProblem(SPARSE, torch.bfloat16, device, width, width)
    heads, tokens = TOY if toy else ATTENTIONS["Wan 14B"]
    operands = usual_operands(problem, heads, tokens, tokens)
    sparsity = Sparsity(SHARE, torch.ones(1, 1, dtype=torch.bool))
    # With a kernel that attends to nothing, what is left is the ordering and the choosing.
    overhead = partial(block_sparse_attention, *operands[:4], operands.scale, sparsity, lambda blocks: blocks.query)
    for kernel in (kernel for kernel in attention.contenders(problem) if not kernel.is_exact):
        row: Row = {"shape": f"{heads} heads, {tokens} tokens", "kernel": kernel.name}
        with noting_failure(row):
            sparse = partial(kernel.attend, operands, sparsity)
            calls = {"exact": partial(exact_attention, operands), "sparse": sparse, "overhead": overhead}
            time_in_turns(calls, device, rounds=1)
            ms = {name: 1e3 * timing.seconds for name, timing in time_in_turns(calls, device, 3, calls=3).items()}
            gain = ms["exact"] / ms["sparse"]
            row |= {"ms": ms["sparse"], "of which ordering and choosing": ms["overhead"], "× exact": gain}
            row["H100 target"] = f"× exact ≥ {TARGET}: {'met' if gain >= TARGET else 'MISSED'}"
            row["failure"] = fault(problem, kernel)
        yield row
