"""The step policy (`wide_steps`): whether this thread's layers take wide activations on the present step."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from dqc.layers.base import QuantLayer
from dqc.models.request import denoising_step, step_of, step_of_own_pipeline, watch_pipelines

__all__ = ["current", "denoising_step", "follow_steps", "forced", "kinds_in"]

logger = logging.getLogger(__name__)


class _ThisThread(threading.local):
    # No class defaults: torch 2.11 would trace those instead of the thread's values.
    def __init__(self) -> None:
        # Layers read only this flag, so a compiled block needs two graphs however many steps there are.
        self.wide = False
        self.forced: bool | None = None


current = _ThisThread()


@contextmanager
def forced(wide: bool) -> Iterator[None]:
    """For a warm-up: every step is computed, whatever the step cache says, and is wide or not as given."""
    before, current.forced = current.forced, wide
    try:
        yield
    finally:
        current.forced = before


def kinds_in(components: Iterable[object]) -> tuple[bool, ...]:
    """The values to give `forced`, one after another, to meet every kind of step that these models have."""
    modules = (module for model in components if isinstance(model, nn.Module) for module in model.modules())
    return (False, True) if any(isinstance(m, QuantLayer) and m.spec.wide_steps for m in modules) else (False,)


def follow_steps(model: nn.Module, wide_steps: tuple[int, ...]) -> None:
    model.register_forward_pre_hook(_ChooseWidth(wide_steps), with_kwargs=True)
    model.register_forward_hook(_leave, always_call=True)


class _ChooseWidth:
    def __init__(self, wide_steps: tuple[int, ...]) -> None:
        self.wide_steps = wide_steps
        watch_pipelines()

    def __reduce__(self) -> Any:
        return _ChooseWidth, (self.wide_steps,)

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _choose_width(self.wide_steps, model, args, kwargs)


@torch.compiler.disable
def _choose_width(wide_steps: tuple[int, ...], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if current.forced is not None:
        current.wide = current.forced
    elif step := step_of(model, args, kwargs) or step_of_own_pipeline(model, args, kwargs):
        current.wide = step.index in wide_steps or step.index - step.total in wide_steps
    else:
        warn_of_unknown_step(type(model).__name__, "wide_steps", "wide")
        current.wide = True


@torch.compiler.disable
def _leave(*unused: object) -> None:
    current.wide = False


@cache
def warn_of_unknown_step(model: str, setting: str, outcome: str) -> None:
    logger.warning(
        f"{model} has {setting}, but no pipeline's scheduler says which step this is, so every step is {outcome}. "
        "Call it inside dqc.denoising_step(index, total)."
    )


def __getattr__(name: str) -> Any:
    """Models that dqc 0.1.0 pickled name their hook `_enter`. Pipelines must be watched before such a model runs."""
    if name != "_enter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    watch_pipelines()
    return _choose_width
