"""Calibrate the layers that ask for it. Each result is a cache entry, so an interrupted run resumes."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from dqc.calibration.replay import fit_model
from dqc.errors import DqcError, RunError
from dqc.generation.calls import Call, Recording, record_calls
from dqc.generation.generator import Generator
from dqc.generation.offload import execution_device
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache, Entry
from dqc.models.components import ALONE, models_of
from dqc.planning.recipe import Calibration
from dqc.planning.selection import Decision, Selection, chosen_layers
from dqc.quant_methods import Fields, QuantSpec

CALLS_PER_SAMPLE = 6
# Far from the seeds of `compare` and `tune`, whose scores must come from samples that nothing was fitted to.
FIRST_SEED = 1 << 29
PROMPTS = Path(__file__).with_name("prompts.txt")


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
