"""The modules that stand in for `nn.Linear`, `nn.Conv2d` and grouped experts."""

from __future__ import annotations

from torch import nn

from dqc.layers.base import QuantLayer, quant_layers
from dqc.layers.conv import QuantConv2d
from dqc.layers.experts import QuantExperts
from dqc.layers.linear import MatmulLayer, QuantLinear
from dqc.models.experts import GroupedLinear

REPLACEMENTS: dict[type[nn.Module], type[QuantLayer]] = {
    nn.Linear: QuantLinear,
    nn.Conv2d: QuantConv2d,
    GroupedLinear: QuantExperts,
}

__all__ = ["REPLACEMENTS", "MatmulLayer", "QuantConv2d", "QuantExperts", "QuantLayer", "QuantLinear", "quant_layers"]
