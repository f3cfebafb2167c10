"""Calibrate the layers that ask for it, a few blocks at a time, by repeating recorded calls as far as those blocks.

Each result is a cache entry, so an interrupted run resumes.
"""

from __future__ import annotations

import gc
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from dqc.calibration.fitting import Fit, Observation, fit_layer
from dqc.errors import DqcError, RunError
from dqc.generation.bf16 import fast_bf16
from dqc.generation.calls import Call, Recording, record_calls
from dqc.generation.generator import Generator
from dqc.generation.offload import CPU, execution_device, free_bytes, leave_the_card
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache, Entry
from dqc.layers.weight_pieces import WeightSource
from dqc.models.components import ALONE, models_of
from dqc.models.inventory import experts_as_modules
from dqc.planning.convert import matrix_of
from dqc.planning.recipe import Calibration
from dqc.planning.selection import Decision, Selection, chosen_layers
from dqc.quant_methods import Fields, QuantSpec

logger = logging.getLogger(__name__)

CALLS_PER_SAMPLE = 6
# Far from the seeds of `compare` and `tune`, whose scores must come from samples that nothing was fitted to.
FIRST_SEED = 1 << 29
PROMPTS = Path(__file__).with_name("prompts.txt")


# For the observations that are held at one time: about one of FLUX's blocks.
GROUP_BYTES = 2 * 10**9
# On a card they take at most this share of the free memory, since the model must run beside them.
FREE_SHARE = 0.25
HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class CalibrationData:
    # Unquantized.
    pipe_or_module: Any
    # What a pipeline generates, or the keywords of a lone model's calls.
    samples: Sampling | Sequence[Mapping[str, Any]]

    def record(self, components: Collection[str], recording: Recording) -> list[dict[str, list[Call]]]:
        """For each sample, each component's calls."""
        if not isinstance(self.samples, Sampling):
            return [{ALONE: [recording.add((), keywords)]} for keywords in self.samples]
        pipe = self.pipe_or_module
        models: dict[str, Any] = {component: models_of(pipe)[component] for component in components}
        first = next(iter(models.values()))
        generator, calls = Generator(pipe, self.samples, execution_device(first), first.dtype), []
        with progress.task("Generating samples to calibrate on", len(self.samples.samples)) as advance:
            for sample in self.samples.samples:
                calls.append(record_calls(generator, sample, models, recording, CALLS_PER_SAMPLE))
                advance(1)
        return calls


def calibration_sampling(sampling_of: Callable[..., Sampling], settings: Calibration) -> Sampling:
    """`sampling_of` takes the settings as keywords. The prompts and seeds are calibration's own."""
    sampling = sampling_of(**dict(settings))
    if sampling.pipeline.condition == "prompt" and settings.prompts is None:
        sampling = sampling_of(**dict(settings) | {"prompts": PROMPTS})
    if len(sampling.samples) < 2:
        raise DqcError("Calibration needs two samples or more, to check each technique. Add prompts or seeds.")
    return replace(sampling, samples=tuple(replace(s, seed=FIRST_SEED + s.index) for s in sampling.samples))


@dataclass(frozen=True)
class FittedLayer:
    """What calibration made of a layer. Its tensors wait on disk."""

    decision: Decision
    entry: Entry

    def fields(self) -> Fields:
        if (content := self.entry.read()) is None:
            raise RunError(f"{self.entry.path} vanished after calibration. Run again, and it is made anew.")
        return load(content)


# Component -> layer -> result.
Fitted = dict[str, dict[str, FittedLayer]]


@dataclass(frozen=True)
class _Job:
    component: str
    layer: str
    wanted: QuantSpec
    tensors: Entry
    # The spec that the layer ended with, and a few words on how it went.
    outcome: Entry


def calibrate(
    selection: Selection, data: Callable[[], CalibrationData], cache: Cache, key: Any = None, all_static: bool = False
) -> Fitted:
    """`data` is called only if the cache lacks a result, since it may have to load the unquantized pipeline.

    `key` covers the weights and the samples. With `all_static`, a static scale is kept even where it does harm.
    """
    jobs = [
        _Job(component, name, spec, *(cache.entry(key, all_static, component, name, spec.key, i) for i in range(2)))
        for component, name, spec in chosen_layers(selection)
        if spec.is_calibrated
    ]
    cache.prune(keep=[entry for job in jobs for entry in (job.tensors, job.outcome)])
    if pending := [job for job in jobs if job.outcome.read() is None or job.tensors.read() is None]:
        _fit(pending, data(), all_static)
        gc.collect()  # The quantized model needs the room.
    fitted: Fitted = {}
    for job in jobs:
        (spec, outcome), asked = job.outcome.read_json(), selection[job.component][job.layer]
        decision = replace(asked, spec=QuantSpec.from_json(spec), why=f"{asked.why}; {outcome}")
        fitted.setdefault(job.component, {})[job.layer] = FittedLayer(decision, job.tensors)
    return fitted


@torch.no_grad()
def _fit(jobs: Sequence[_Job], data: CalibrationData, all_static: bool) -> None:
    models, components = models_of(data.pipe_or_module), dict.fromkeys(job.component for job in jobs)
    with Recording() as recording:
        try:
            recorded = data.record(components, recording)
        except OSError as error:
            raise RunError(f"Calibration could not record its samples: {error}. Make room, or set TMPDIR.") from error
        with progress.task("Calibrating", len(jobs)) as advance:
            for component in components:
                own = {job.layer: job for job in jobs if job.component == component}
                wanted = {name: job.wanted for name, job in own.items()}
                samples = [calls.get(component, []) for calls in recorded]
                for name, fit, outcome in fit_model(models[component], wanted, samples, all_static):
                    own[name].tensors.write(save({field: t.cpu().contiguous() for field, t in fit.fields.items()}))
                    own[name].outcome.write_json([fit.spec.to_json(), outcome])
                    advance(1)


class _SeenEnoughError(Exception):
    """Ends a call after the last layer that is being observed."""


def fit_model(
    model: nn.Module, wanted: Mapping[str, QuantSpec], samples: Sequence[Sequence[Call]], must_be_static: bool
) -> Iterator[tuple[str, Fit, str]]:
    """Yield (layer, its fit, how it went). Each sees the unquantized model's inputs, so none depends on another."""
    crowded_out = 0
    with experts_as_modules(model):
        order = _order_of_calls(model, wanted, next((calls[0] for calls in samples if calls), None))
        names = sorted(wanted, key=lambda name: order.index(name) if name in order else len(order))
        for group in _groups(model, names):
            seen = _observe(model, group, samples, [name for name in order if name in group])
            for name in group:
                if not seen[name].hessian.isfinite().all():
                    raise DqcError(f"The inputs of {name} hold NaN or Inf before any quantizing. Try --dtype bfloat16.")
                fit, outcome = _fit_matrix(matrix_of(model, name), wanted[name], seen.pop(name), must_be_static)
                if must_be_static and fit.spec.static_activations != wanted[name].static_activations:
                    raise DqcError(
                        f"{name} needs a static scale, but calibration gave it no usable input. --ignore it."
                    )
                crowded_out += fit.fields["weight_codes"].device != execution_device(model)
                yield name, fit, outcome
    leave_the_card(model)
    if crowded_out:
        logger.warning("%d layers were calibrated on the CPU, which is slower, for want of VRAM.", crowded_out)


def _fit_matrix(weight: WeightSource, wanted: QuantSpec, seen: Observation, must_be_static: bool) -> tuple[Fit, str]:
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
