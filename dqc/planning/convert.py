"""Put quantized layers into a model."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import torch
from torch import nn

from dqc.backends import Problem, choose
from dqc.backends.hardware import best_device, require_dtypes_of
from dqc.errors import DqcError
from dqc.layers import MatmulLayer, QuantConv, QuantLayer, QuantLinear, replacement_for
from dqc.layers.experts import QuantExperts, QuantSwiGLUExperts, experts_as_matrix
from dqc.layers.weight_pieces import WeightSource, require_finite
from dqc.models import structure
from dqc.models.components import ALONE, qualified
from dqc.models.experts import GroupedLinear
from dqc.models.inventory import expert_stacks, layer_at
from dqc.models.roles import Role, role_of
from dqc.planning.description import device_of, rows_of
from dqc.planning.selection import Selection, chosen_layers
from dqc.planning.speed_notes import speed_notes
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.convolution import columns_of
from dqc.quant_methods.weight import empty_fields

logger = logging.getLogger(__name__)

NUCLEUS_EXPERTS = "diffusers.models.transformers.transformer_nucleusmoe_image.SwiGLUExperts"


def matrix_of(model: nn.Module, name: str) -> WeightSource:
    """An unquantized layer's weight as the matrix that is quantized."""
    layer = layer_at(model, name)
    source = WeightSource.of(name, layer.weight)
    return experts_as_matrix(layer, source) if isinstance(layer, GroupedLinear) else source


def build(model: nn.Module, name: str, spec: QuantSpec, device: str = "meta") -> QuantLayer:
    """The quantized layer for `name`, with its storage still to be filled. The model is left as it is."""
    original, matrix = layer_at(model, name), matrix_of(model, name)
    columns = matrix.columns if spec.layout == "dense" else columns_of(original.weight.shape, spec.layout)
    layer = _replacement(original)(original, spec, empty_fields(spec, matrix.rows, columns, device))
    if isinstance(layer, QuantLinear):
        layer.few_rows = role_of(model, name, original) is Role.MODULATION
    return layer


def _replacement(layer: nn.Module) -> type[QuantLayer]:
    replacement = replacement_for(layer)
    assert replacement is not None, "only layers that can be replaced are selected"
    return replacement


def place(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    owner = model.get_submodule(parent)
    if isinstance(layer, QuantExperts):
        delattr(owner, own)
    setattr(owner, own, layer)
    if parent and f"{type(owner).__module__}.{type(owner).__name__}" == NUCLEUS_EXPERTS and not expert_stacks(owner):
        model.set_submodule(parent, QuantSwiGLUExperts(owner))


def install(model: nn.Module, name: str, spec: QuantSpec) -> QuantLayer:
    """Build the quantized layer, and put it in the original's place."""
    layer = build(model, name, spec)
    place(model, name, layer)
    return layer


def choose_backends(model: nn.Module, pin: tuple[str, ...], device: torch.device | None = None) -> None:
    """Choose each layer's backend, for `device` or else for where the layer is."""
    layers = [layer for layer in model.modules() if isinstance(layer, MatmulLayer | QuantConv)]
    for layer in layers:
        layer.pin = pin
        layer.prepare(device or layer.weight_codes.device, layer.compute_dtype)
    # On a CPU, emulation is the usual case; on a card, people expect speed.
    if layers and (runner := device or device_of(layers[0], best_device())).type != "cpu":
        for note in speed_notes(rows_of(ALONE, model, {}, runner), runner):
            logger.warning(note)


def require_convertible(models: Mapping[str, nn.Module], selection: Selection, pin: tuple[str, ...]) -> None:
    """Refuse all that can be refused before any work is done."""
    for component in selection:
        require_not_offloaded(component, models[component], "Quantize first, or use dqc.load, and offload afterwards.")
    for component, name, spec in chosen_layers(selection):
        layer = layer_at(models[component], name)
        weight = layer.weight.detach()
        require_dtypes_of(spec, weight.device)
        require_finite(qualified(component, _replacement(layer).weight_name(name)), weight)
        if pin and isinstance(layer, nn.Linear | GroupedLinear):
            for matmul in {spec.matmul(), spec.matmul(wide=bool(spec.wide_steps))}:
                choose(Problem(matmul, layer.out_features, layer.in_features, weight.dtype, weight.device), pin)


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
