"""Quantize a pipeline or a model that is in memory already."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dqc.calibration import CalibrationData, Fitted, calibrate, calibration_sampling, with_fitted_decisions
from dqc.checkpoint.configs import mark_quantized
from dqc.checkpoint.provenance import note_provenance, provenance_of_live
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.layers.weight_pieces import quantize_weight
from dqc.models.components import kinds_of, models_of
from dqc.plan import Plan
from dqc.planning import convert
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Selection, chosen_layers, recipes_by_component, select
from dqc.planning.speedups import choose_speedups
from dqc.quant_methods.weight import fields_of
from dqc.speedups import apply_states

Inputs = Sequence[Mapping[str, Any]]


def quantize_in_place(
    pipe_or_module: Any, recipe: Recipe, pin: tuple[str, ...], inputs: Inputs | None, calibrations: Cache | None = None
) -> Plan:
    """Nothing names a live model's weights, so `calibrations` must be used for these weights alone."""
    models = models_of(pipe_or_module)
    selection = select(recipe, recipes_by_component(recipe, kinds_of(models)), models)
    speedups = choose_speedups(recipe, models)
    convert.require_convertible(models, selection, pin)
    if inputs is not None and not any(spec.is_calibrated for _, _, spec in chosen_layers(selection)):
        raise DqcError("Nothing in the recipe calibrates, so it needs no inputs. Add gptq, or leave them out.")
    with tempfile.TemporaryDirectory() as folder:
        data = partial(_calibration_data, pipe_or_module, recipe, inputs)
        key = recipe.calibration.model_dump(), [getattr(model, "dtype", None) for model in models.values()]
        fitted = calibrate(selection, data, calibrations or Cache(Path(folder)), key)
        selection = with_fitted_decisions(selection, fitted)
        _replace_layers(models, selection, fitted, pin)
    for component, states in speedups.items():
        apply_states(models[component], states)
    provenance = provenance_of_live(pipe_or_module).model_copy(update={"recipe": recipe.to_dict()})
    for component in selection:
        mark_quantized(models[component])
        note_provenance(models[component], provenance)
    return describe(models, selection)


def _calibration_data(pipe_or_module: Any, recipe: Recipe, inputs: Inputs | None) -> CalibrationData:
    if isinstance(pipe_or_module, nn.Module) != (inputs is not None) or (inputs is not None and len(inputs) < 2):
        raise DqcError("To calibrate a lone model, pass inputs=[{...}, {...}], two or more. A pipeline makes its own.")
    samples = inputs or calibration_sampling(partial(Sampling.of_live, pipe_or_module), recipe.calibration)
    return CalibrationData(pipe_or_module, samples)


@torch.inference_mode(False)
def _replace_layers(
    models: Mapping[str, nn.Module], selection: Selection, fitted: Fitted, pin: tuple[str, ...]
) -> None:
    """All or none. The new layers wait on the CPU while the originals are kept, so this takes no more VRAM."""
    chosen, built = chosen_layers(selection), []
    by_device: defaultdict[torch.device, nn.ModuleList] = defaultdict(nn.ModuleList)
    with progress.task("Quantizing", len(chosen)) as advance:
        for component, name, spec in chosen:
            model, device = models[component], convert.weight_of(models[component], name).device
            if fit := fitted.get(component, {}).get(name):
                fields = fit.fields()
            else:
                fields = fields_of(quantize_weight(convert.matrix_of(model, name), spec.weights, device))
            layer = convert.build(model, name, spec, {field: values.cpu() for field, values in fields.items()})
            built.append((model, name, layer))
            by_device[device].append(layer)
            advance(1)
    for device, layers in by_device.items():
        convert.choose_backends(layers, pin, device)
    for model, name, layer in built:
        convert.place(model, name, layer)
    for device, layers in by_device.items():
        layers.to(device)
