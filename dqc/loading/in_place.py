"""Quantize a pipeline or a model that is in memory already."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.calibration import CalibrationData, calibration_sampling
from dqc.checkpoint.configs import mark_quantized
from dqc.checkpoint.layout import disk_fields
from dqc.checkpoint.provenance import ModelRecord, provenance_of_live, record_of, set_record
from dqc.checkpoint.tuning import follow_tuning
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.generation.schedulers import scheduler_of_pipeline
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.loading.choices import Choices
from dqc.loading.folding import Folding
from dqc.loading.stream import Stream, copy_pieces
from dqc.models.components import kinds_of, models_of
from dqc.plan import Plan
from dqc.planning import convert
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe
from dqc.planning.selection import recipes_by_component
from dqc.rewrites.fold.installing import install_fold
from dqc.speedups import apply_states

Inputs = Sequence[Mapping[str, Any]]


def quantize_in_place(
    pipe_or_module: Any, recipe: Recipe, pin: tuple[str, ...], inputs: Inputs | None, calibrations: Cache | None = None
) -> Plan:
    """Nothing names a live model's weights, so `calibrations` must be used for these weights alone."""
    models = models_of(pipe_or_module)
    recipes = recipes_by_component(recipe, kinds_of(models))
    choices = Choices.of(recipe, recipes, models, partial(scheduler_of_pipeline, pipe_or_module))
    convert.require_convertible(models, choices.selection, pin)
    if inputs is not None and not choices.awaits_calibration:
        raise DqcError("Nothing in the recipe calibrates, so it needs no inputs. Add gptq, or leave them out.")
    with torch.inference_mode(False):
        choices = choices.folded(lambda name: Stream.of_live(models[name]), lambda name: _device_of(models[name]))
    with tempfile.TemporaryDirectory() as folder:
        data = partial(_calibration_data, pipe_or_module, recipe, inputs)
        key = recipe.calibration.model_dump(), [getattr(model, "dtype", None) for model in models.values()]
        choices = choices.calibrated(data, calibrations or Cache(Path(folder)), key)
        _replace_layers(models, choices, pin)
    for component, states in choices.speedups.items():
        apply_states(models[component], states)
    provenance = provenance_of_live(pipe_or_module).model_copy(update={"recipe": recipe.to_dict()})
    for component in choices.selection:
        mark_quantized(models[component])
    for component in {*choices.selection, *choices.speedups}:
        record = record_of(models[component]) or ModelRecord(provenance.base_model)
        set_record(models[component], replace(record, recipe=provenance.model_dump()["recipe"]))
        follow_tuning(models[component], provenance)
    return describe(models, choices.selection)


def _calibration_data(pipe_or_module: Any, recipe: Recipe, inputs: Inputs | None) -> CalibrationData:
    if isinstance(pipe_or_module, nn.Module) != (inputs is not None) or (inputs is not None and len(inputs) < 2):
        raise DqcError("To calibrate a lone model, pass inputs=[{...}, {...}], two or more. A pipeline makes its own.")
    samples = inputs or calibration_sampling(partial(Sampling.of_live, pipe_or_module), recipe.calibration)
    return CalibrationData(pipe_or_module, samples)


@torch.inference_mode(False)
def _replace_layers(models: Mapping[str, nn.Module], choices: Choices, pin: tuple[str, ...]) -> None:
    """All or none. The new layers wait on the CPU while the originals are kept, so this takes no more VRAM."""
    streams = [choices.applied_to(name, Stream.of_live(models[name]), "cpu") for name in choices.selection]
    built = [(stream, name, layer) for stream in streams for name, layer in stream.to_quantize.items()]
    by_device: defaultdict[torch.device, nn.ModuleList] = defaultdict(nn.ModuleList)
    size = sum(values.nbytes for _, _, layer in built for values in layer.fields.values())
    with progress.task("Quantizing", size) as advance:
        for stream, name, layer in built:
            device = stream.model.get_parameter(layer.weight_name(name)).device
            copy_pieces(stream.layer_pieces(name, device), disk_fields(name, layer.spec, layer.fields), advance)
            by_device[device].append(layer)
    folded = {name: _folded_weights(models[name], folding) for name, folding in choices.foldings.items()}
    for device, layers in by_device.items():
        convert.choose_backends(layers, pin, device)
    for stream, name, layer in built:
        convert.place(stream.model, name, layer)
        stream.stored.clear()  # It would keep the originals on the card.
    for component, folding in choices.foldings.items():
        assert folding.basis is not None
        model, weights = models[component], folded[component]
        devices = {name: model.get_parameter(f"{name}.weight").device for name in weights}
        install_fold(model, folding.fold, folding.basis, weights)
        for name, device in devices.items():
            model.get_submodule(name).to(device)
    for device, layers in by_device.items():
        layers.to(device)


def _folded_weights(model: nn.Module, folding: Folding) -> dict[str, Tensor]:
    return {name: weight.whole().cpu() for name, weight in folding.folded_weights(Stream.of_live(model)).items()}


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
