"""Calibrate the layers that ask for it. Each result is a file, which a later run with the same inputs reuses."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from dqc import __version__, progress, structure
from dqc.calibration.replay import fit_model
from dqc.checkpoint.blueprint import Blueprint, Fitted, FittedLayer
from dqc.checkpoint.fingerprint import key_of, lora_key, source_key
from dqc.checkpoint.load import load_blueprint
from dqc.errors import DqcError, RunError
from dqc.files import pruned_cache, write_atomically
from dqc.generation.calls import Call, record_calls
from dqc.generation.generator import Generator
from dqc.generation.sampling import Sampling
from dqc.quant_methods import Fields, QuantSpec
from dqc.recipe import Calibration
from dqc.selection import Decision, Selection, chosen_layers

CALLS_PER_SAMPLE = 6
# Far from the seeds of `compare` and `tune`, whose scores must come from samples that nothing was fitted to.
FIRST_SEED = 1 << 29
PROMPTS = Path(__file__).with_name("prompts.txt")

# (component, layer) -> (the spec that it asks for, the file for its result).
Jobs = dict[tuple[str, str], tuple[QuantSpec, Path]]
# For each sample, each component's calls.
Recording = list[dict[str, list[Call]]]


def calibrated(blueprint: Blueprint, device: torch.device) -> Blueprint:
    """The blueprint, ready to stream. What the cache lacks is fitted now, with the dense pipeline on `device`."""
    if not blueprint.awaits_calibration:
        return blueprint
    source, settings = blueprint.source, blueprint.recipe.calibration
    if source.pipeline_index is None:
        raise DqcError(
            f"Calibration generates samples, and {source.location.name} is a single model. Name the whole pipeline, "
            "or load the model and call dqc.quantize(model, recipe, inputs=[...])."
        )
    sampling = _for_calibration(lambda options: Sampling.of(source, **options), settings)
    is_foreign = blueprint.layout is not None  # Other tools' layouts have static scales for all layers or none.
    samples = [sample.prompt for sample in sampling.samples], sampling.arguments, sampling.scheduler
    key = key_of(__version__, source_key(source), lora_key(blueprint.lora), blueprint.dtype, samples, is_foreign)
    names = [path.name for _, path in _jobs(blueprint.selection, key, Path()).values()]
    jobs = _jobs(blueprint.selection, key, pruned_cache("calibration", keep=set(names)))
    if pending := {place: job for place, job in jobs.items() if _read_result(job[1]) is None}:
        _fit_stored(
            Blueprint.draw(source, None, blueprint.dtype, blueprint.lora), sampling, pending, device, is_foreign
        )
        gc.collect()  # The quantized model needs the room.
    fitted = _results(jobs, blueprint.selection)
    return Blueprint.draw(source, blueprint.recipe, blueprint.dtype, blueprint.lora, blueprint.layout, fitted)


@contextmanager
def calibrated_live(
    target: Any, selection: Selection, settings: Calibration, inputs: Sequence[Mapping[str, Any]] | None
) -> Iterator[tuple[Selection, Callable[[str, str], Fields | None]]]:
    """The selection as calibration leaves it, and a way to read each fitted layer's tensors."""
    if not any(spec.is_calibrated for _, _, spec in chosen_layers(selection)):
        if inputs is not None:
            raise DqcError("Nothing in the recipe calibrates, so it needs no inputs. Add gptq, or leave them out.")
        yield selection, lambda component, name: None
        return
    if isinstance(target, nn.Module) != (inputs is not None) or (inputs is not None and len(inputs) < 2):
        raise DqcError("To calibrate a lone model, pass inputs=[{...}, {...}], two or more. A pipeline makes its own.")

    def record(folder: Path) -> Recording:
        if inputs is not None:
            return [{structure.ALONE: [Call.record(folder, (), keywords)]} for keywords in inputs]
        sampling = _for_calibration(lambda options: Sampling.of_live(target, **options), settings)
        return _generate(target, sampling, jobs, folder)

    with tempfile.TemporaryDirectory() as results:
        jobs = _jobs(selection, "", Path(results))
        _fit(jobs, structure.models_of(target), record, must_be_static=False)
        fitted = _results(jobs, selection)
        yield (
            {c: own | {name: fit.decision for name, fit in fitted.get(c, {}).items()} for c, own in selection.items()},
            lambda component, name: load_file(jobs[component, name][1]) if (component, name) in jobs else None,
        )


def _for_calibration(sampling_of: Callable[[dict[str, Any]], Sampling], settings: Calibration) -> Sampling:
    sampling = sampling_of(dict(settings))
    if sampling.condition == "prompt" and settings.prompts is None:
        sampling = sampling_of(dict(settings) | {"prompts": PROMPTS})
    if len(sampling.samples) < 2:
        raise DqcError("Calibration needs two samples or more, to check each technique. Add prompts or seeds.")
    return replace(sampling, samples=tuple(replace(s, seed=FIRST_SEED + s.index) for s in sampling.samples))


def _jobs(selection: Selection, key: str, folder: Path) -> Jobs:
    return {
        (component, name): (spec, folder / f"{key_of(key, component, name, repr(spec))}.safetensors")
        for component, name, spec in chosen_layers(selection)
        if spec.is_calibrated
    }


def _generate(pipe: Any, sampling: Sampling, jobs: Jobs, folder: Path) -> Recording:
    models: dict[str, Any] = {component: structure.models_of(pipe)[component] for component, _ in jobs}
    generator, recording = Generator(pipe, sampling, pipe.device, next(iter(models.values())).dtype), []
    with progress.task("Generating samples to calibrate on", len(sampling.samples)) as advance:
        for sample in sampling.samples:
            recording.append(record_calls(generator, sample, models, folder, CALLS_PER_SAMPLE))
            advance(1)
    return recording


def _fit_stored(dense: Blueprint, sampling: Sampling, jobs: Jobs, device: torch.device, must_be_static: bool) -> None:
    pipe = load_blueprint(dense, device, ())
    _fit(jobs, structure.models_of(pipe), lambda folder: _generate(pipe, sampling, jobs, folder), must_be_static)


def _fit(
    jobs: Jobs, models: Mapping[str, nn.Module], record: Callable[[Path], Recording], must_be_static: bool
) -> None:
    try:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            recording = record(Path(folder))
            with progress.task("Calibrating", len(jobs)) as advance:
                for component in dict.fromkeys(component for component, _ in jobs):
                    wanted = {name: spec for (own, name), (spec, _) in jobs.items() if own == component}
                    samples = [calls.get(component, []) for calls in recording]
                    for name, fit, outcome in fit_model(models[component], wanted, samples, must_be_static):
                        tensors = {field: values.cpu().contiguous() for field, values in fit.fields.items()}
                        facts = {"spec": fit.spec.to_json(), "outcome": outcome}
                        write_atomically(jobs[component, name][1], save(tensors, facts))
                        advance(1)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Calibration could not keep its work: {error}. Make room, or set DQC_CACHE, and rerun."
        ) from error


def _read_result(path: Path) -> tuple[QuantSpec, str] | None:
    try:
        with safe_open(path, "pt") as file:
            result = QuantSpec.from_json(file.metadata()["spec"]), file.metadata()["outcome"]
        os.utime(path)  # For `pruned_cache`.
    except (OSError, SafetensorError, ValueError, KeyError, TypeError):
        return None
    return result


def _results(jobs: Jobs, selection: Selection) -> Fitted:
    fitted: Fitted = {}
    for (component, name), (_, path) in jobs.items():
        if (result := _read_result(path)) is None:
            raise RunError(f"{path} vanished during calibration. Run again, and it is made anew.")
        decision = Decision(result[0], f"{selection[component][name].why}; {result[1]}")
        fitted.setdefault(component, {})[name] = FittedLayer(decision, path)
    return fitted
