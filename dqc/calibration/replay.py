"""Calibrate a model a few blocks at a time, by repeating its recorded calls as far as those blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dqc.calibration.fitting import Fit, fit_layer
from dqc.calibration.observation import Observation
from dqc.errors import DqcError
from dqc.generation.bf16 import fast_bf16
from dqc.generation.calls import Call
from dqc.quant_methods import QuantSpec

# For the observations that are held at one time: about one of FLUX's blocks.
GROUP_BYTES = 2 * 10**9
HELD_OUT_EVERY = 4


class _SeenEnoughError(Exception):
    """Ends a call after the last layer that is being observed."""


def fit_model(
    model: nn.Module, wanted: Mapping[str, QuantSpec], samples: Sequence[Sequence[Call]], must_be_static: bool
) -> Iterator[tuple[str, Fit, str]]:
    """Yield (layer, its fit, how it went). Every layer sees the dense model's inputs, so none depends on another."""
    order = _order_of_calls(model, wanted, next((calls[0] for calls in samples if calls), None))
    for group in _groups(model, sorted(wanted, key=lambda name: order.index(name) if name in order else len(order))):
        seen = _observe(model, group, samples, [name for name in order if name in group])
        for name in group:
            if not seen[name].hessian.isfinite().all():
                raise DqcError(f"The inputs of {name} hold NaN or Inf before any quantizing. Try --dtype bfloat16.")
            weight = model.get_parameter(f"{name}.weight").detach().flatten(1).float()
            fit, outcome = fit_layer(weight, wanted[name], seen.pop(name), must_be_static)
            if must_be_static and fit.spec.static_activations != wanted[name].static_activations:
                raise DqcError(f"{name} needs a static scale, but calibration gave it no usable input. --ignore it.")
            yield name, fit, outcome


def _order_of_calls(model: nn.Module, names: Mapping[str, QuantSpec], call: Call | None) -> list[str]:
    order: list[str] = []
    with ExitStack() as stack:
        for name in names:
            note = partial(lambda name, *unused: order.append(name), name)
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(note))
        if call:
            _repeat(call, model)
    return order


def _groups(model: nn.Module, names: list[str]) -> Iterator[list[str]]:
    group: list[str] = []
    used = 0
    for name in names:
        size = Observation.nbytes(model.get_submodule(name))
        if group and used + size > GROUP_BYTES:
            yield group
            group, used = [], 0
        group.append(name)
        used += size
    yield group


def _observe(
    model: nn.Module, group: list[str], samples: Sequence[Sequence[Call]], expected: list[str]
) -> dict[str, Observation]:
    seen = {name: Observation(model.get_submodule(name)) for name in group}
    is_held_out, visits = False, 0

    def observe(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal visits
        seen[name].add(inputs[0], is_held_out)
        visits += 1
        if visits == len(expected) and name == expected[-1]:
            raise _SeenEnoughError

    with ExitStack() as stack:
        for name in group:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(observe, name)))
        for number, calls in enumerate(samples):
            is_held_out = number % HELD_OUT_EVERY == 1
            for call in calls:
                visits = 0
                with suppress(_SeenEnoughError):
                    _repeat(call, model)
    return seen


def _repeat(call: Call, model: nn.Module) -> None:
    first: Any = next(model.parameters())
    with torch.no_grad(), fast_bf16(first.device, first.dtype):
        call.repeat(model)
