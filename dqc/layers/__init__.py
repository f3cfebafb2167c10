"""The modules that stand in for `nn.Linear`, convolutions and grouped experts."""

from __future__ import annotations

from torch import nn

from dqc.layers.base import QuantLayer, quant_layers
from dqc.layers.conv import QuantConv, QuantConv2d
from dqc.layers.conv_subclasses import quantized_class
from dqc.layers.experts import QuantExperts
from dqc.layers.linear import MatmulLayer, QuantLinear
from dqc.models.experts import GroupedLinear

REPLACEMENTS: dict[type[nn.Module], type[QuantLayer]] = {
    nn.Linear: QuantLinear,
    nn.Conv2d: QuantConv2d,
    GroupedLinear: QuantExperts,
}


def replacement_for(layer: nn.Module | None) -> type[QuantLayer] | None:
    """The class that takes the place of an unquantized layer, if dqc has one."""
    if isinstance(layer, nn.Conv2d | nn.Conv3d):
        return quantized_class(layer)
    return None if layer is None else REPLACEMENTS.get(type(layer))


__all__ = [
    "REPLACEMENTS",
    "MatmulLayer",
    "QuantConv",
    "QuantConv2d",
    "QuantExperts",
    "QuantLayer",
    "QuantLinear",
    "quant_layers",
    "replacement_for",
]
