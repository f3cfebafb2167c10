"""Sparse attention's contenders. All are given the same blocks, and give the reference's result."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.backends.attention.problem import AttentionKernel, AttentionProblem, Mode, Operands, reference_result
from dqc.backends.refusals import triton_refusal
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention
from dqc.kernels.sparse.blocks import Blocks

FLEX = "flex_attention"
# Triton multiplies nothing narrower.
LEAST_WIDTH = 16


class Flex(AttentionKernel):
    gives_reference = True

    def __init__(self, device_type: str, warps: int = 4, widens: bool = False) -> None:
        """One that `widens` computes 16-bit operands in FP32, which a CPU without AMX does faster."""
        self.device_type, self.warps, self.widens = device_type, warps, widens
        variant = f"{warps}_warps" if device_type == "cuda" else "fp32" if widens else "cpu"
        self.name = f"{FLEX}_{variant}"

    def refusal(self, problem: AttentionProblem) -> str | None:
        if problem.device.type != self.device_type:
            return "is not for this device"
        if self.device_type == "cpu":
            return "has nothing to widen" if self.widens and problem.dtype == torch.float32 else None
        if min(problem.width, problem.value_width) < LEAST_WIDTH:
            return f"takes heads at least {LEAST_WIDTH} wide"
        return triton_refusal(problem.device, (8, 0))

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        assert isinstance(mode, Sparsity)
        query, key, value, mask, _, scale = operands
        return block_sparse_attention(query, key, value, mask, scale, mode, self._attend_blocks)

    @property
    def family(self) -> str:
        return FLEX

    def _attend_blocks(self, blocks: Blocks) -> Tensor:
        from dqc.kernels.sparse.flex import flex_blocks

        dtype = blocks.query.dtype
        if self.widens:
            blocks = blocks._replace(query=blocks.query.float(), key=blocks.key.float(), value=blocks.value.float())
        return flex_blocks(blocks, self.warps).to(dtype)


class SparseReference(AttentionKernel):
    """It needs no compiler, and still beats exact attention. On a card, its loop would wait for each block."""

    name, gives_reference = "sparse_reference", True

    def refusal(self, problem: AttentionProblem) -> str | None:
        return None if problem.device.type == "cpu" else "is for CPUs"

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        return reference_result(operands, mode)


# In the order that they are expected to win.
KERNELS = (Flex("cuda", 4), Flex("cuda", 8), Flex("cpu", widens=True), Flex("cpu"), SparseReference())
