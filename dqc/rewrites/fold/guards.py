"""Refuse inputs that a basis does not cover. Two hooks do, once for each call of the model and outside its blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.layers.folded import BASIS, CURE, FOLDED_DTYPE
from dqc.rewrites.fold.curve import ACTIVATIONS, OVERSHOOT
from dqc.rewrites.fold.record import Fold


def guard(model: nn.Module, fold: Fold, buffers: dict[str, Any]) -> None:
    """`buffers` holds the basis."""
    model.get_submodule(fold.sinusoid).register_forward_pre_hook(_RangeGuard(fold.last_timestep), with_kwargs=True)
    model.get_submodule(fold.embedder).register_forward_hook(_SpanGuard(fold.activations, fold.tolerance, buffers))


def share_outside(inputs: Tensor, basis: Tensor) -> Tensor:
    """For each row, the length of its part outside the span of the basis, over its own."""
    inputs, basis = inputs.float(), basis.to(inputs.device, torch.float32)
    with torch.autocast(inputs.device.type, enabled=False):
        outside = inputs - inputs @ basis @ basis.T
    return outside.norm(dim=-1) / inputs.norm(dim=-1)


@dataclass
class _RangeGuard:
    last_timestep: float

    def __post_init__(self) -> None:
        self.message = (
            f"A timestep is not between 0 and {self.last_timestep:g}, the range that the modulation is folded for. "
            f"Check the scheduler. Or: {CURE}"
        )

    def __call__(self, sinusoid: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        (timesteps,) = (*args, *kwargs.values())
        if not timesteps.is_meta:
            _require((timesteps >= 0) & (timesteps.float() <= self.last_timestep * (1 + OVERSHOOT)), self.message)


@dataclass
class _SpanGuard:
    """It checks the embedder's output, since adapters, hooks and writes to the weights all change that."""

    activations: tuple[str, ...]
    tolerance: float
    buffers: dict[str, Any]

    def __call__(self, embedder: nn.Module, args: tuple[Tensor, ...], embedding: Tensor) -> None:
        if embedding.is_meta:
            return
        inputs = embedding.detach()
        for name in self.activations:
            inputs = ACTIVATIONS[name](inputs)
        _require(
            share_outside(inputs, self.buffers[BASIS].view(FOLDED_DTYPE)) <= self.tolerance,
            "The time embedder has changed since the modulation was folded for it. Merge a LoRA that changes it as "
            "the model loads, with dqc.load(..., lora=FILE) or --lora. Or: " + CURE,
        )


def _require(conditions: Tensor, message: str) -> None:
    if torch.compiler.is_compiling() or (conditions.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(conditions.all(), message)  # A graph cannot wait for the answer.
    elif not conditions.all():
        raise DqcError(message)
