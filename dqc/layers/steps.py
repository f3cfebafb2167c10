"""The step policy: which denoising step this thread is in, and so whether its layers take wide activations."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from dqc.layers.base import QuantLayer

logger = logging.getLogger(__name__)


class _ThisThread(threading.local):
    # No class defaults: torch 2.11 would trace those instead of the thread's values.
    def __init__(self) -> None:
        # Layers read only this flag, so a compiled block needs two graphs however many steps there are.
        self.wide = False
        self.declared: tuple[int, int] | None = None
        self.forced: bool | None = None


current = _ThisThread()


@contextmanager
def denoising_step(index: int, total: int) -> Iterator[None]:
    """For a loop of your own: denoisers called inside are at step `index`, from 0, of `total`."""
    before, current.declared = current.declared, (index, total)
    try:
        yield
    finally:
        current.declared = before


@contextmanager
def forced(wide: bool | None) -> Iterator[None]:
    before, current.forced = current.forced, wide
    try:
        yield
    finally:
        current.forced = before


def kinds_in(components: Iterable[object]) -> tuple[bool | None, ...]:
    """The values to give `forced`, one after another, to meet every kind of step that these models have."""
    modules = (module for model in components if isinstance(model, nn.Module) for module in model.modules())
    return (False, True) if any(isinstance(m, QuantLayer) and m.spec.wide_steps for m in modules) else (None,)


def follow_steps(model: nn.Module, wide_steps: tuple[int, ...]) -> None:
    model.register_forward_pre_hook(partial(_enter, wide_steps), with_kwargs=True)
    model.register_forward_hook(_leave, always_call=True)


@torch.compiler.disable
def _enter(wide_steps: tuple[int, ...], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if current.forced is not None:
        current.wide = current.forced
    elif step := current.declared or _step_of_caller(kwargs.get("timestep", args[1] if len(args) > 1 else None)):
        index, total = step
        current.wide = index in wide_steps or index - total in wide_steps
    else:
        _warn_once(type(model).__name__)
        current.wide = True


@torch.compiler.disable
def _leave(*unused: object) -> None:
    current.wide = False


def _step_of_caller(timestep: Any) -> tuple[int, int] | None:
    """Requests share a denoiser but not a scheduler, so only the call stack says whose step this is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if (timesteps := getattr(getattr(caller, "scheduler", None), "timesteps", None)) is not None:
            position = _position(caller.scheduler, timestep)
            total = getattr(caller, "_num_timesteps", None) or len(timesteps)  # Image-to-image skips the first ones.
            return None if position is None else (position - len(timesteps) + total, total)
        frame = frame.f_back
    return None


def _position(scheduler: Any, timestep: Any) -> int | None:
    if hasattr(scheduler, "step_index"):
        return scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    timesteps = torch.as_tensor(scheduler.timesteps).tolist()
    now = None if timestep is None else torch.as_tensor(timestep).flatten()[0].item()
    return timesteps.index(now) if now in timesteps else None


@cache
def _warn_once(name: str) -> None:
    logger.warning(
        "%s has wide_steps, but no pipeline's scheduler says which step this is, so every step is wide. "
        "Call it inside dqc.denoising_step(index, total).",
        name,
    )
