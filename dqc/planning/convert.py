"""Put quantized layers into a model, and describe a model that has them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dqc.backends import BACKENDS, Backend, Problem, choose, expected, native_methods
from dqc.backends.hardware import best_device
from dqc.errors import DqcError
from dqc.layers import REPLACEMENTS, QuantLayer, QuantLinear
from dqc.layers.weight_pieces import require_finite
from dqc.planning import structure
from dqc.planning.plan import ComponentSize, LayerPlan, Plan, qualified, weight_bytes
from dqc.planning.selection import Selection, chosen_layers, role_of, weighted_layers
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.weight import empty_fields

logger = logging.getLogger(__name__)


def quant_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}


def build(model: nn.Module, name: str, spec: QuantSpec, fields: Fields | None = None) -> QuantLayer:
    """The quantized layer for `name`, with the model left as it is. Without `fields`, its storage is on `meta`."""
    original: Any = model.get_submodule(name)
    fields = fields or empty_fields(spec, original.weight.shape[0], original.weight.shape[1:].numel(), "meta")
    layer = REPLACEMENTS[type(original)](original, spec, fields)
    if isinstance(layer, QuantLinear):
        layer.few_rows = structure.is_modulation(name)
    return layer


def install(model: nn.Module, name: str, spec: QuantSpec, fields: Fields | None = None) -> QuantLayer:
    """Build the quantized layer, and put it in the original's place."""
    layer = build(model, name, spec, fields)
    model.set_submodule(name, layer)
    return layer


def choose_backends(model: nn.Module, pin: tuple[str, ...], device: torch.device | None = None) -> None:
    """Choose each layer's backend, for `device` or else for where the layer is."""
    linears = [layer for layer in model.modules() if isinstance(layer, QuantLinear)]
    for layer in linears:
        layer.pin = pin
        layer.prepare(device or layer.weight_codes.device, layer.compute_dtype)
    # On a CPU, emulation is the usual case; on a card, people expect speed.
    if linears and (runner := device or _device_of(linears[0])).type != "cpu":
        for note in _emulation_notes(linears, runner):
            logger.warning(note)


def require_convertible(models: Mapping[str, nn.Module], selection: Selection, pin: tuple[str, ...]) -> None:
    """Refuse all that can be refused, so that an error leaves the models as they were."""
    for component in selection:
        require_not_offloaded(component, models[component], "Quantize first, or use dqc.load, and offload afterwards.")
    for component, name, spec in chosen_layers(selection):
        dense: Any = models[component].get_submodule(name)
        require_finite(qualified(component, f"{name}.weight"), dense.weight.detach())
        if pin and isinstance(dense, nn.Linear):
            for matmul in {spec.matmul(), spec.matmul(wide=bool(spec.wide_steps))}:
                choose(
                    Problem(matmul, dense.out_features, dense.in_features, dense.weight.dtype, dense.weight.device), pin
                )


def describe(models: Mapping[str, nn.Module], selection: Selection, others: tuple[ComponentSize, ...] = ()) -> Plan:
    """The plan that `models` now follow. Models that were neither selected nor quantized get a size but no rows."""
    rows: list[LayerPlan] = []
    sizes: list[ComponentSize] = []
    for component, model in models.items():
        detailed = component in selection or structure.is_denoiser(component) or quant_layers(model)
        own = list(_rows(component, model, selection)) if detailed else []
        size = weight_bytes(model)
        sizes.append(ComponentSize(component, size + sum(row.source_bytes - row.bytes for row in own), size))
        rows += own
    return Plan(tuple(rows), (*sizes, *others), tuple(_notes(models, rows)))


def _device_of(layer: QuantLayer) -> torch.device:
    return best_device() if layer.weight_codes.is_meta else layer.weight_codes.device


def _rows(component: str, model: nn.Module, selection: Selection) -> Iterator[LayerPlan]:
    layer: Any
    for name, layer in weighted_layers(model):
        spec = layer.spec if isinstance(layer, QuantLayer) else None
        decision = selection.get(component, {}).get(name)
        why = decision.why if decision else "already quantized" if spec else "not quantized"
        dense_bytes = layer.weight.numel() * layer.weight.element_size()
        stored = sum(p.nbytes for key, p in layer.named_parameters() if key != "bias") if spec else dense_bytes
        shape, role = tuple(layer.weight.shape), role_of(name, layer)
        yield LayerPlan(component, name, shape, spec, _kernel(layer), dense_bytes, stored, why, role, _emulates(layer))


def _backend(layer: QuantLinear) -> Backend:
    return BACKENDS[layer.backend] if layer.backend else expected(layer.problem(_device_of(layer), layer.compute_dtype))


def _kernel(layer: nn.Module) -> str:
    if isinstance(layer, QuantLinear):
        return _backend(layer).label
    return layer.kernel if isinstance(layer, QuantLayer) else "dense"


def _emulates(layer: nn.Module) -> bool:
    return not _backend(layer).native if isinstance(layer, QuantLinear) else isinstance(layer, QuantLayer)


def _emulation_notes(linears: list[QuantLinear], device: torch.device) -> Iterator[str]:
    if emulated := {layer.spec.method for layer in linears if layer.spec.activations and _emulates(layer)}:
        faster = [method for method in native_methods(device) if method not in emulated]
        cure = f"{' or '.join(faster)} would be faster." if faster else "No other method runs natively on it."
        yield f"{', '.join(sorted(emulated))}: emulated on this device, which saves memory but not time. {cure}"


def _notes(models: Mapping[str, nn.Module], rows: list[LayerPlan]) -> Iterator[str]:
    if linears := [layer for model in models.values() for layer in model.modules() if isinstance(layer, QuantLinear)]:
        yield from _emulation_notes(linears, _device_of(linears[0]))
    if any(row.spec and row.source_bytes == 4 * torch.Size(row.shape).numel() for row in rows):
        yield "The model computes in FP32. For a GPU, pass --dtype bfloat16 (dtype=torch.bfloat16)."


def require_not_offloaded(component: str, model: nn.Module, cure: str) -> None:
    def offloaded(module: nn.Module) -> bool:
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
        own_forward = isinstance(module, structure.WEIGHTED) and "forward" in vars(module)
        return own_forward or any("offload" in name for name in hooks)

    if any(map(offloaded, model.modules())) or any(parameter.is_meta for parameter in model.parameters()):
        raise DqcError(
            f"{component or 'The model'} is offloaded, wrapped by hooks or on the meta device, so its weights "
            f"cannot be replaced. {cure}"
        )
