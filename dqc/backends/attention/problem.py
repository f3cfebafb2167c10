"""What an attention kernel is asked, what it must answer, and the check of that on the device itself."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.kernels.attention import reference_attention
from dqc.kernels.sparse.attention import Sparsity, block_sparse_attention
from dqc.kernels.sparse.reference import reference_blocks

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# How a call is to depart from exact attention: "int8", "fp8", or by skipping blocks.
Mode = str | Sparsity
# A problem's mode, for any sparsity.
SPARSE = "sparse"

# From the reference, as a share of the worst row's size. A code that rounds the other way moves one weight by up to an
# eighth in FP8; a wrong scale moves them all.
TOLERANCE = {"int8": 0.03, "fp8": 0.08, SPARSE: 0.03}
# From exact attention, as the root mean square over the rows. The reference is at 0.01 in int8, and at 0.04 in fp8.
PEER_TOLERANCE = {"exact": 0.01, "int8": 0.025, "fp8": 0.06}
# A peer's worst row may be this many times further off.
WORST_ROW = 3
# The keys that a kernel takes in one step, or a divisor of that.
TILE = 64


class Operands(NamedTuple):
    """The tensors are [batch, heads, tokens, width], and the mask broadcasts to [batch, heads, queries, keys]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float


class Masking(NamedTuple):
    dtype: torch.dtype
    # Without a row for each query, it hides keys from all of them, as for a padded prompt.
    has_rows: bool


@dataclass(frozen=True)
class AttentionProblem:
    """A kind of call, whatever its lengths."""

    mode: str
    dtype: torch.dtype
    device: torch.device
    width: int
    value_width: int
    masking: Masking | None = None
    is_causal: bool = False
    # Whether several heads of Q share one of K and V.
    is_grouped: bool = False

    @classmethod
    def of(cls, operands: Operands, mode: str) -> AttentionProblem:
        query, key, value, mask, is_causal, _ = operands
        masking = None if mask is None else Masking(mask.dtype, mask.shape[2] > 1)
        is_grouped = key.shape[1] != query.shape[1]
        return cls(mode, query.dtype, query.device, query.shape[3], value.shape[3], masking, is_causal, is_grouped)

    @property
    def title(self) -> str:
        """As a recipe asks for it."""
        return "sparse_attention" if self.mode == SPARSE else f"attention: {self.mode}"


class AttentionKernel(ABC):
    name: str
    # It quantizes nothing, so it need not be faster by much to be worth using.
    is_exact = False
    # As dqc's does. Others round in their own ways, and may be about as far from exact attention as the mode is.
    gives_reference = False

    @abstractmethod
    def refusal(self, problem: AttentionProblem) -> str | None:
        """Why this kernel cannot take the problem, or None if it can. The text follows the kernel's name."""

    @abstractmethod
    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        """[batch, tokens, heads, width], with any strides."""

    def release(self) -> list[str]:
        """The versions of the packages that it comes from. What was learned of one does not hold for the next."""
        return []

    @property
    def family(self) -> str:
        """The name that users see, which a kernel's tilings share."""
        return self.name

    @property
    def label(self) -> str:
        return f"{self.family} ({'exact' if self.is_exact else 'native'})"


def exact_attention(operands: Operands) -> Tensor:
    """By whichever kernel torch picks."""
    query, key, value, mask, is_causal, scale = operands
    is_grouped = key.shape[1] != query.shape[1]
    out = F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    return out.transpose(1, 2)


def reference_result(operands: Operands, mode: Mode) -> Tensor:
    if isinstance(mode, str):
        return reference_attention(*operands, mode)
    query, key, value, mask, _, scale = operands
    return block_sparse_attention(query, key, value, mask, scale, mode, reference_blocks)


def fault(problem: AttentionProblem, kernel: AttentionKernel, queries: int = 150, keys: int = 200) -> str | None:
    """What is wrong with the kernel's results, or None. If `keys` leaves a tile part empty, so does the check."""
    is_ours = kernel.gives_reference
    is_ragged = keys % TILE or problem.mode == SPARSE  # A sparse call's race serves both kinds of length.
    operands = awkward_operands(problem, 2 * TILE + queries % TILE, 2 * TILE + (7 if is_ragged else 0))
    mode: Mode = problem.mode
    if is_ours and mode == SPARSE:
        operands, mode = _sparse_call(problem)
    originals = [tensor.clone() for tensor in operands[:3]]
    actual = kernel.attend(operands, mode)
    if not all(map(torch.equal, originals, operands[:3])):
        return "it changes its inputs"
    expected = reference_result(operands, mode).float() if is_ours else exact_attention(_in_fp32(operands))
    if actual.shape != expected.shape or actual.dtype != problem.dtype:
        return f"it returned {actual.dtype} {tuple(actual.shape)}"
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-6)
    worst, usual = errors.amax().item(), errors.square().mean().sqrt().item()
    if is_ours:
        return None if worst <= TOLERANCE[problem.mode] else f"its result is off by {worst:.1%}"
    tolerance = PEER_TOLERANCE["exact" if kernel.is_exact else problem.mode]
    if usual <= tolerance and worst <= WORST_ROW * tolerance:
        return None
    return f"its result is off by {usual:.1%}, and its worst row by {worst:.1%}"


def usual_operands(problem: AttentionProblem, heads: int, queries: int, keys: int) -> Operands:
    """Seeded, and laid out as models lay them out. With a mask there are two samples, which it treats differently."""
    generator, samples = torch.Generator().manual_seed(0), 2 if problem.masking else 1
    key_heads = heads // 2 if problem.is_grouped else heads

    def normal(tokens: int, count: int, width: int) -> Tensor:
        values = torch.randn(samples, tokens, count, width, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(problem.device, problem.dtype).transpose(1, 2)

    query, key = normal(queries, heads, problem.width), normal(keys, key_heads, problem.width)
    value = normal(keys, key_heads, problem.value_width)
    return Operands(query, key, value, _mask(problem, queries, keys), problem.is_causal, problem.width**-0.5)


def awkward_operands(problem: AttentionProblem, queries: int, keys: int) -> Operands:
    """With what has made black pictures elsewhere: a zero query, a huge channel of K, V near the limit of FP16."""
    operands = usual_operands(problem, 4 if problem.is_grouped else 2, queries, keys)
    operands.query[:, :, 0] = 0
    operands.key[..., 0] += 300
    operands.value[:, 1] *= 8000
    return operands


def _sparse_call(problem: AttentionProblem) -> tuple[Operands, Sparsity]:
    """Eight blocks, after a prompt that a bias weighs and partly hides."""
    tokens, prompt = 9 * TILE + 7, 40
    operands = awkward_operands(replace(problem, masking=None), tokens, tokens)
    bias = torch.zeros(1, 1, 1, tokens, dtype=problem.dtype, device=problem.device)
    bias[..., : prompt // 2], bias[..., 0] = 2, -math.inf
    return operands._replace(mask=bias), Sparsity(0.5, torch.arange(tokens, device="cpu")[None] >= prompt)


def _mask(problem: AttentionProblem, queries: int, keys: int) -> Tensor | None:
    """It hides the last keys, and all keys from one query or else from one sample."""
    if problem.masking is None:
        return None
    dtype, has_rows = problem.masking
    mask = torch.ones(2, 1, queries if has_rows else 1, keys, dtype=torch.bool, device=problem.device)
    mask[..., keys - keys // 8 :] = False
    mask[1, :, 0] = False
    return mask if dtype == torch.bool else torch.where(mask, 0.0, -math.inf).to(dtype)


def _in_fp32(operands: Operands) -> Operands:
    query, key, value, mask, is_causal, scale = operands
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    return Operands(query.float(), key.float(), value.float(), mask, is_causal, scale)
