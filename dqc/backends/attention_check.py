"""Hold the attention kernel against the reference on the device itself, and race it against exact attention."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import triton_cuda
from dqc.backends.check import TIMED_RUNS, synchronize
from dqc.errors import first_line
from dqc.kernels.attention import reference_attention

if TYPE_CHECKING:
    from dqc.kernels.gpu.attention import AttentionTiling

# The numbers of queries and of keys that are raced. A call counts as the nearest.
LENGTHS = (128, 512, 2048, 8192)
RACED_HEADS = 16
WIDEST_HEAD = 256
# Quantizing must be worth its error.
CLEAR_WIN = 0.95
# Of a row's size. A code that rounds the other way moves one weight by up to an eighth in FP8; a wrong scale, all.
TOLERANCE = {"int8": 0.03, "fp8": 0.08}


@dataclass(frozen=True)
class AttentionProblem:
    mode: str
    dtype: torch.dtype
    device: torch.device
    width: int
    value_width: int
    # The mask's dtype, and whether it has a row for each query.
    masking: tuple[torch.dtype, bool] | None = None
    is_causal: bool = False

    def refusal(self) -> str | None:
        """Why the Triton kernel cannot take this problem."""
        if max(self.width, self.value_width) > WIDEST_HEAD:
            return f"takes heads up to {WIDEST_HEAD} wide"
        problem: Any = self  # These two read only the device and the dtype.
        capability = (8, 9) if self.mode == "fp8" else (8, 0)
        return triton_cuda.triton_refusal(self.device, capability) or triton_cuda.sixteen_bit_refusal(problem)

    @property
    def tilings(self) -> tuple[AttentionTiling, ...]:
        from dqc.kernels.gpu.attention import tilings_for

        return tilings_for(max(self.width, self.value_width))

    def kernels(self) -> list[Callable[..., Tensor]]:
        from dqc.kernels.gpu.attention import triton_attention

        return [partial(triton_attention, mode=self.mode, tiling=tiling) for tiling in self.tilings]

    def operands(self, heads: int, queries: int, keys: int) -> tuple[Any, ...]:
        """Seeded, and laid out as models lay them out."""
        generator = torch.Generator().manual_seed(0)

        def normal(tokens: int, width: int) -> Tensor:
            one_head = torch.randn(1, tokens, 1, width, generator=generator, dtype=torch.float32, device="cpu")
            gains = torch.linspace(0.5, 1.5, heads, device=self.device)[:, None]
            return (one_head.to(self.device) * gains).to(self.dtype).transpose(1, 2)

        mask = None
        if self.masking:
            dtype, has_rows = self.masking
            mask = torch.ones(1, 1, queries if has_rows else 1, keys, dtype=torch.bool, device=self.device)
            mask[..., keys - keys // 8 :], mask[:, :, 1:2] = False, False
            mask = mask if dtype == torch.bool else torch.where(mask, 0.0, -math.inf).to(dtype)
        tensors = normal(queries, self.width), normal(keys, self.width), normal(keys, self.value_width)
        return *tensors, mask, self.is_causal, self.width**-0.5


class Race(NamedTuple):
    fault: str | None
    # By the class of the queries, then of the keys: the number of the fastest tiling, or None for exact attention.
    winners: list[list[int | None]]


def exact_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    is_grouped = key.shape[1] != query.shape[1]
    out = F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return out.transpose(1, 2).contiguous()


def fault(problem: AttentionProblem, kernel: Callable[..., Tensor]) -> str | None:
    """What is wrong with the kernel's results, or None."""
    query, key, value, *rest = problem.operands(2, 150, 200)
    # What has made black pictures elsewhere: a huge channel of K, and V near the limit of FP16.
    query[:, :, 0], key[..., 0], value[:, 1] = 0, key[..., 0] + 300, value[:, 1] * 8000
    expected = reference_attention(query, key, value, *rest, problem.mode).float()  # type: ignore[call-arg]
    try:
        actual = kernel(query, key, value, *rest).float()
        synchronize(problem.device)
    except Exception as error:  # Drivers and compilers raise anything.
        return f"it raised {type(error).__name__}: {first_line(error)}"
    worst = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-6)).amax().item()
    return None if worst <= TOLERANCE[problem.mode] else f"its result is off by {worst:.1%}"


def seconds(run: Callable[..., Tensor], operands: tuple[Any, ...]) -> float:
    runs = []
    for _ in range(TIMED_RUNS + 1):
        start = time.perf_counter()
        run(*operands)
        synchronize(operands[0].device)
        runs.append(time.perf_counter() - start)
    return min(runs[1:])


def race(problem: AttentionProblem) -> Race:
    def winner(queries: int, keys: int) -> int | None:
        operands = problem.operands(RACED_HEADS, queries, keys)
        times = [seconds(kernel, operands) for kernel in kernels]
        return times.index(min(times)) if min(times) < CLEAR_WIN * seconds(exact_attention, operands) else None

    kernels = problem.kernels()
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        if found := next(filter(None, (fault(problem, kernel) for kernel in kernels)), None):
            return Race(found, [])
        return Race(None, [[winner(queries, keys) for keys in LENGTHS] for queries in LENGTHS])
