"""The plan that models follow, read from the layers and the speed-ups that they have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dqc.backends import BACKENDS, Backend, expected
from dqc.backends.hardware import best_device
from dqc.layers import MatmulLayer, QuantLayer, quant_layers
from dqc.models.components import is_denoiser, kind_of
from dqc.models.inventory import other_tensors, weight_bytes, weighted_layers
from dqc.models.roles import Role, role_of
from dqc.plan import ComponentSize, LayerPlan, Plan
from dqc.planning import notes
from dqc.planning.selection import Decision, Selection
from dqc.planning.speed_notes import speed_notes
from dqc.speedups import SPEEDUPS, states_of

UNQUANTIZED_KERNEL = "dense"


def describe(models: Mapping[str, nn.Module], selection: Selection, others: tuple[ComponentSize, ...] = ()) -> Plan:
    """Models that were neither selected nor quantized get a size but no rows."""
    rows: list[LayerPlan] = []
    sizes: list[ComponentSize] = []
    size_notes: list[str] = []
    speedup_notes: list[str | None] = []
    speedups: dict[str, dict[str, Any]] = {key: {} for key in SPEEDUPS}
    for component, model in models.items():
        is_detailed = component in selection or is_denoiser(component, model) or quant_layers(model)
        layers = list(rows_of(component, model, selection.get(component, {}), best_device())) if is_detailed else []
        size, saved = weight_bytes(model), sum(row.source_bytes - row.bytes for row in layers)
        sizes.append(ComponentSize(component, size + saved, size, kind_of(component, model)))
        rows += layers
        if component in selection:
            size_notes += notes.size_notes(sizes[-1], layers, selection[component])
        for key, state in states_of(model).items():
            device = next((tensor.device for tensor in model.parameters() if not tensor.is_meta), best_device())
            speedups[key][component] = state
            rows += SPEEDUPS[key].rows(component, model, device)
            speedup_notes.append(SPEEDUPS[key].note(component, state, device))
    quantized = (layer for model in models.values() for layer in quant_layers(model).values())
    device = next((device_of(layer, best_device()) for layer in quantized), best_device())
    said = *speed_notes(rows, device), *size_notes, *notes.fp32_notes(rows), *filter(None, speedup_notes)
    return Plan(tuple(rows), (*sizes, *others), tuple(dict.fromkeys(said)), speedups)


def rows_of(
    component: str, model: nn.Module, decisions: Mapping[str, Decision], device: torch.device
) -> Iterator[LayerPlan]:
    """`device` is where layers that are still on `meta` are expected to run."""
    layer: Any
    for name, layer in weighted_layers(model):
        spec = layer.spec if isinstance(layer, QuantLayer) else None
        why = decisions[name].why if name in decisions else "already quantized" if spec else "not quantized"
        before = layer.weight.numel() * layer.weight.element_size()
        after = sum(values.nbytes for values in layer.fields.values()) if spec else before
        kernel = layer.kernel if spec else UNQUANTIZED_KERNEL
        shape, role = tuple(layer.weight.shape), role_of(model, name, layer)
        row = LayerPlan(component, name, shape, spec, kernel, before, after, why, role, emulated=spec is not None)
        if isinstance(layer, MatmulLayer):
            backend = backend_of(layer, device)
            row = replace(row, kernel=backend.label, emulated=not backend.native, relative_time=layer.relative_time)
        yield row
    for name, tensor in other_tensors(model).items():
        why, size = "not a linear layer, a convolution or experts", tensor.nbytes
        yield LayerPlan(component, name, tuple(tensor.shape), None, UNQUANTIZED_KERNEL, size, size, why, Role.OTHER)


def backend_of(layer: MatmulLayer, device: torch.device) -> Backend:
    """The one that was chosen, or else the likely choice."""
    if layer.backend:
        return BACKENDS[layer.backend]
    return expected(layer.problem(device_of(layer, device), layer.compute_dtype))


def device_of(layer: QuantLayer, if_meta: torch.device) -> torch.device:
    return if_meta if layer.weight_codes.is_meta else layer.weight_codes.device
