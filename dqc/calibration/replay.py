"""Calibrate a model a few blocks at a time, by repeating its recorded calls as far as those blocks."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from dqc.calibration.fitting import Fit, fit_layer
from dqc.calibration.observation import Observation
from dqc.errors import DqcError
from dqc.generation.bf16 import fast_bf16
from dqc.generation.calls import Call
from dqc.generation.offload import CPU, execution_device, free_bytes, leave_the_card
from dqc.layers.weight_pieces import WeightSource
from dqc.models.inventory import experts_as_modules
from dqc.planning.convert import matrix_of
from dqc.quant_methods import QuantSpec

logger = logging.getLogger(__name__)

# For the observations that are held at one time: about one of FLUX's blocks.
GROUP_BYTES = 2 * 10**9
# On a card they take at most this share of the free memory, since the model must run beside them.
FREE_SHARE = 0.25
HELD_OUT_EVERY = 4


class _SeenEnoughError(Exception):
    """Ends a call after the last layer that is being observed."""


def fit_model(
    model: nn.Module, wanted: Mapping[str, QuantSpec], samples: Sequence[Sequence[Call]], must_be_static: bool
) -> Iterator[tuple[str, Fit, str]]:
    """Yield (layer, its fit, how it went). Each sees the unquantized model's inputs, so none depends on another."""
    with experts_as_modules(model):
        yield from _fit_groups(model, wanted, samples, must_be_static)


def _fit_groups(
    model: nn.Module, wanted: Mapping[str, QuantSpec], samples: Sequence[Sequence[Call]], must_be_static: bool
) -> Iterator[tuple[str, Fit, str]]:
    order = _order_of_calls(model, wanted, next((calls[0] for calls in samples if calls), None))
    names = sorted(wanted, key=lambda name: order.index(name) if name in order else len(order))
    crowded_out = 0
    for group in _groups(model, names):
        seen = _observe(model, group, samples, [name for name in order if name in group])
        for name in group:
            if not seen[name].hessian.isfinite().all():
                raise DqcError(f"The inputs of {name} hold NaN or Inf before any quantizing. Try --dtype bfloat16.")
            fit, outcome = _fit(matrix_of(model, name), wanted[name], seen.pop(name), must_be_static)
            if must_be_static and fit.spec.static_activations != wanted[name].static_activations:
                raise DqcError(f"{name} needs a static scale, but calibration gave it no usable input. --ignore it.")
            crowded_out += fit.fields["weight_codes"].device != execution_device(model)
            yield name, fit, outcome
    leave_the_card(model)
    if crowded_out:
        logger.warning("%d layers were calibrated on the CPU, which is slower, for want of VRAM.", crowded_out)


def _fit(weight: WeightSource, wanted: QuantSpec, seen: Observation, must_be_static: bool) -> tuple[Fit, str]:
    """GPTQ needs several copies of the Hessian, so a card that could collect it may be too small to use it."""

    def attempt() -> tuple[Fit, str]:
        matrix = weight.read(0, weight.rows).to(seen.hessian.device).flatten(1).float()
        return fit_layer(matrix, wanted, seen, must_be_static)

    with suppress(torch.OutOfMemoryError):
        return attempt()
    seen.move_to(CPU)
    return attempt()


def _order_of_calls(model: nn.Module, names: Mapping[str, QuantSpec], call: Call | None) -> list[str]:
    order: list[str] = []
    with ExitStack() as stack:
        for name in names:
            note = partial(lambda name, *unused: order.append(name), name)
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(note))
        if call:
            _repeat(call, model)
    return order


def _groups(model: nn.Module, names: list[str]) -> Iterator[dict[str, torch.device]]:
    """Layers to observe together, each with the device for its observation: the CPU, if the card has no room."""
    device = execution_device(model)
    room = FREE_SHARE * free_bytes(device)
    limits = {CPU: GROUP_BYTES, device: min(GROUP_BYTES, room)}
    group: dict[str, torch.device] = {}
    used: Counter[torch.device] = Counter()
    for name in names:
        size = Observation.nbytes(model.get_submodule(name))
        place = device if size <= room else CPU
        if used[place] and used[place] + size > limits[place]:
            yield group
            group, used = {}, Counter()
        group[name] = place
        used[place] += size
    yield group


def _observe(
    model: nn.Module, group: Mapping[str, torch.device], samples: Sequence[Sequence[Call]], expected: list[str]
) -> dict[str, Observation]:
    seen = {name: Observation(model.get_submodule(name), device) for name, device in group.items()}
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
    with torch.no_grad(), fast_bf16(execution_device(model), next(model.parameters()).dtype):
        call.repeat(model)
