"""`wide_steps`: whether this thread's layers take wide activations on the present step."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dqc.layers.base import quant_layers
from dqc.models.pipeline_hooks import watch_pipelines
from dqc.models.request import step_of


class _ThisThread(threading.local):
    # No class defaults: torch 2.11 would trace those instead of the thread's values.
    def __init__(self) -> None:
        # Layers read only this flag, so a compiled block needs two graphs however many steps there are.
        self.wide = False


current = _ThisThread()


def kinds_in(components: Iterable[object]) -> tuple[bool, ...]:
    """The values to give `rehearsal`, one after another, to meet every kind of step that these models have."""
    models = (model for model in components if isinstance(model, nn.Module))
    has_wide_steps = any(layer.spec.wide_steps for model in models for layer in quant_layers(model).values())
    return (False, True) if has_wide_steps else (False,)


def follow_steps(model: nn.Module, wide_steps: tuple[int, ...]) -> None:
    model.register_forward_pre_hook(_ChooseWidth(wide_steps), with_kwargs=True)
    model.register_forward_hook(_leave, always_call=True)


def stop_following_steps(model: nn.Module) -> None:
    """torch removes a hook only by its handle, which a copy of the model lacks."""
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook is _leave or isinstance(hook, _ChooseWidth)]:
            del hooks[key]


class _ChooseWidth:
    def __init__(self, wide_steps: tuple[int, ...]) -> None:
        self.wide_steps = wide_steps
        watch_pipelines()

    def __reduce__(self) -> Any:
        return _ChooseWidth, (self.wide_steps,)

    @torch.compiler.disable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = step_of(model, args, kwargs, otherwise="wide_steps makes every step wide")
        current.wide = step is None or step.is_among(self.wide_steps)


@torch.compiler.disable
def _leave(*unused: object) -> None:
    current.wide = False
