"""The plan's rows for one model, read from the layers that it has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dqc.backends import BACKENDS, Backend, expected
from dqc.layers import MatmulLayer, QuantLayer
from dqc.models.inventory import other_tensors, weighted_layers
from dqc.models.roles import Role, role_of
from dqc.plan import LayerPlan
from dqc.planning.selection import Decision

UNQUANTIZED_KERNEL = "dense"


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
