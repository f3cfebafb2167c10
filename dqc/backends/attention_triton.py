"""dqc's own attention kernel. Each of its tilings is a contender."""

from __future__ import annotations

from torch import Tensor

from dqc.backends.attention_problem import SIXTEEN_BITS, AttentionKernel, AttentionProblem, Operands
from dqc.backends.refusals import triton_refusal

NAME = "triton_attention"
WIDEST_HEAD = 256


class TritonAttention(AttentionKernel):
    """It gives the result of `reference_attention`."""

    def __init__(self, queries: int) -> None:
        """A program takes so many queries."""
        self.name, self.queries = f"{NAME}_{queries}", queries

    def refusal(self, problem: AttentionProblem) -> str | None:
        if refusal := kernel_refusal(problem):
            return refusal
        from dqc.kernels.gpu.attention import tilings_for

        tilings = tilings_for(max(problem.width, problem.value_width))
        return None if self.queries in (tiling.queries for tiling in tilings) else "is a tiling for other heads"

    def attend(self, operands: Operands, mode: str) -> Tensor:
        from dqc.kernels.gpu.attention import tilings_for, triton_attention

        tilings = tilings_for(max(operands.query.shape[3], operands.value.shape[3]))
        return triton_attention(*operands, mode, next(tiling for tiling in tilings if tiling.queries == self.queries))

    @property
    def family(self) -> str:
        return NAME


def kernel_refusal(problem: AttentionProblem) -> str | None:
    """Why no tiling can take the problem."""
    if max(problem.width, problem.value_width) > WIDEST_HEAD:
        return f"takes heads up to {WIDEST_HEAD} wide"
    if refusal := triton_refusal(problem.device, (8, 9) if problem.mode == "fp8" else (8, 0)):
        return refusal
    return None if problem.dtype in SIXTEEN_BITS else "needs BF16 or FP16"


KERNELS = tuple(map(TritonAttention, (128, 64, 32)))
