"""The plan that models follow, read from the layers and the speed-ups that they have."""

from __future__ import annotations

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dqc.backends import BACKENDS, convolution, expected
from dqc.backends.hardware import best_device
from dqc.io.sizes import format_bytes
from dqc.layers import MatmulLayer, QuantConv, QuantLayer, quant_layers
from dqc.layers.folded import BASIS, FoldedLinear
from dqc.models.components import is_denoiser, kind_of, qualified
from dqc.models.inventory import other_tensors, weight_bytes, weighted_layers
from dqc.models.roles import Role, role_of
from dqc.plan import ComponentSize, LayerPlan, Plan
from dqc.planning.selection import Decision, Selection
from dqc.planning.speed_notes import speed_notes
from dqc.rewrites.fold.installing import fold_of
from dqc.speedups import SPEEDUPS, states_of

UNQUANTIZED_KERNEL = "dense"
# 8 bits in place of 16 leave a little over half.
LARGE_SHARE = 0.6
GROUPS_NAMED = 4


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
            size_notes += _size_notes(sizes[-1], layers, selection[component])
        for key, state in states_of(model).items():
            device = next((tensor.device for tensor in model.parameters() if not tensor.is_meta), best_device())
            speedups[key][component] = state
            rows += SPEEDUPS[key].rows(component, model, device)
            speedup_notes.append(SPEEDUPS[key].note(component, state, device))
    quantized = (layer for model in models.values() for layer in quant_layers(model).values())
    device = next((device_of(layer, best_device()) for layer in quantized), best_device())
    said = *speed_notes(rows, device), *size_notes, *_fp32_notes(rows), *filter(None, speedup_notes)
    return Plan(tuple(rows), (*sizes, *others), tuple(dict.fromkeys(said)), speedups)


def rows_of(
    component: str, model: nn.Module, decisions: Mapping[str, Decision], device: torch.device
) -> Iterator[LayerPlan]:
    """`device` is where layers that are still on `meta` are expected to run."""
    layer: Any
    fold = fold_of(model)
    for name, layer in weighted_layers(model):
        spec = layer.spec if isinstance(layer, QuantLayer) else None
        why = decisions[name].why if name in decisions else "already quantized" if spec else "not quantized"
        before = layer.weight.numel() * layer.weight.element_size()
        after = sum(values.nbytes for values in layer.fields.values()) if spec else before
        kernel = layer.kernel if spec else UNQUANTIZED_KERNEL
        shape, role = tuple(layer.weight.shape), role_of(model, name, layer)
        row = LayerPlan(component, name, shape, spec, kernel, before, after, why, role, emulated=spec is not None)
        if isinstance(layer, MatmulLayer):
            problem = layer.problem(device_of(layer, device), layer.compute_dtype)
            backend = BACKENDS[layer.backend] if layer.backend else expected(problem)
            row = replace(row, kernel=backend.label, emulated=not backend.native, relative_time=layer.relative_time)
        elif isinstance(layer, QuantConv) and not layer.is_weight_only:
            chosen, time = convolution.expected(layer.problem(device_of(layer, device), layer.compute_dtype), layer.pin)
            row = replace(row, kernel=chosen.label, emulated=not chosen.native, relative_time=time)
        if fold and isinstance(layer, FoldedLinear):
            row = replace(row, bytes=layer.weight_folded.nbytes, why=fold.summary, folded_rank=fold.rank)
        yield row
    if fold:
        basis, why = model.get_buffer(BASIS), "the basis of the folded layers"
        yield LayerPlan(
            component, BASIS, tuple(basis.shape), None, UNQUANTIZED_KERNEL, 0, basis.nbytes, why, Role.OTHER
        )
    for name, tensor in other_tensors(model).items():
        if name != BASIS:
            why, size = "not a linear layer, a convolution or experts", tensor.nbytes
            yield LayerPlan(component, name, tuple(tensor.shape), None, UNQUANTIZED_KERNEL, size, size, why, Role.OTHER)


def device_of(layer: QuantLayer, if_meta: torch.device) -> torch.device:
    return if_meta if layer.weight_codes.is_meta else layer.weight_codes.device


def _fp32_notes(rows: Sequence[LayerPlan]) -> Iterator[str]:
    if any(row.spec and row.source_bytes == 4 * math.prod(row.shape) for row in rows):
        yield "The model computes in FP32. For a GPU, pass --dtype bfloat16 (dtype=torch.bfloat16)."


def _size_notes(size: ComponentSize, rows: Sequence[LayerPlan], decisions: Mapping[str, Decision]) -> Iterator[str]:
    """For a model that was quantized and stays large: where its bytes are, and the overrides that would take them."""
    methods = Counter(row.method for row in rows if row.spec)
    if not methods or size.bytes <= LARGE_SHARE * size.source_bytes:
        return
    left = [row for row in rows if row.method == "none"]
    note = f"{size.name or 'The model'} keeps {size.bytes / size.source_bytes:.0%} of its size."
    if reasons := _bytes_by(left, lambda row: row.why).most_common(2):
        note += f" Unquantized: {'; '.join(f'{format_bytes(count)}, {why}' for why, count in reasons)}."
    selectable = [row for row in left if row.name in decisions and decisions[row.name].can_be_overridden]
    groups = _bytes_by(selectable, _pattern_for).most_common(GROUPS_NAMED)
    method = methods.most_common(1)[0][0]
    if overrides := {pattern: method for pattern, count in groups if count >= 0.02 * size.source_bytes}:
        yield f"{note} To shrink it, add `overrides: {json.dumps(overrides)}` to a recipe, and check with dqc compare."
    else:
        yield f"{note} To shrink it, ignore fewer layers, or choose a method with fewer bits."


def _bytes_by(rows: Sequence[LayerPlan], key: Callable[[LayerPlan], str]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for row in rows:
        totals[key(row)] += row.bytes
    return totals


def _pattern_for(row: LayerPlan) -> str:
    """The layer and its like in every other block: up_blocks.1.resnets.0.conv1 gives up_blocks.*.resnets.*.conv*."""
    return qualified(row.component, re.sub(r"\d+", "*", glob.escape(row.name)))
