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
from dqc.checkpoint import classes
from dqc.checkpoint.provenance import note_provenance, provenance_of_live
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.layers.weight_pieces import WeightSource, quantize_weight
from dqc.planning import convert, structure
from dqc.planning.plan import Plan
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Selection, chosen_layers, recipes_by_component, select
from dqc.quant_methods.weight import fields_of

Inputs = Sequence[Mapping[str, Any]]


def quantize_in_place(
    pipe_or_module: Any, recipe: Recipe, pin: tuple[str, ...], inputs: Inputs | None, calibrations: Cache | None = None
) -> Plan:
    """Nothing names a live model's weights, so `calibrations` must be used for these weights alone."""
    models = structure.models_of(pipe_or_module)
    selection = select(recipe, recipes_by_component(recipe, models), models)
    convert.require_convertible(models, selection, pin)
    if inputs is not None and not any(spec.is_calibrated for _, _, spec in chosen_layers(selection)):
        raise DqcError("Nothing in the recipe calibrates, so it needs no inputs. Add gptq, or leave them out.")
    with tempfile.TemporaryDirectory() as folder:
        data = partial(_calibration_data, pipe_or_module, recipe, inputs)
        key = recipe.calibration.model_dump(), [getattr(model, "dtype", None) for model in models.values()]
        fitted = calibrate(selection, data, calibrations or Cache(Path(folder)), key)
        selection = with_fitted_decisions(selection, fitted)
        _replace_layers(models, selection, fitted, pin)
    provenance = provenance_of_live(pipe_or_module).model_copy(update={"recipe": recipe.to_dict()})
    for component in selection:
        classes.mark_quantized(models[component])
        note_provenance(models[component], provenance)
    return convert.describe(models, selection)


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
    chosen, originals = chosen_layers(selection), []
    by_device: defaultdict[torch.device, nn.ModuleList] = defaultdict(nn.ModuleList)
    try:
        with progress.task("Quantizing", len(chosen)) as advance:
            for component, name, spec in chosen:
                model, weight = models[component], models[component].get_parameter(f"{name}.weight")
                if layer := fitted.get(component, {}).get(name):
                    fields = layer.fields()
                else:
                    fields = fields_of(quantize_weight(WeightSource.of(name, weight), spec.weights, weight.device))
                originals.append((model, name, model.get_submodule(name)))
                on_cpu = {field: values.cpu() for field, values in fields.items()}
                by_device[weight.device].append(convert.install(model, name, spec, on_cpu))
                advance(1)
        for device, layers in by_device.items():
            convert.choose_backends(layers, pin, device)
    except BaseException:
        for model, name, original in originals:
            model.set_submodule(name, original)
        raise
    originals.clear()
    for device, layers in by_device.items():
        layers.to(device)
