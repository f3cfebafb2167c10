"""What an attention kernel is asked, and what it must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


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


class AttentionKernel(ABC):
    name: str
    # It quantizes nothing, so it need not be faster by much to be worth using.
    is_exact = False

    @abstractmethod
    def refusal(self, problem: AttentionProblem) -> str | None:
        """Why this kernel cannot take the problem, or None if it can. The text follows the kernel's name."""

    @abstractmethod
    def attend(self, operands: Operands, mode: str) -> Tensor:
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
