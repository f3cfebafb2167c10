"""The modules that stand in for `nn.Linear` and `nn.Conv2d`."""

from __future__ import annotations

from torch import nn

from dqc.layers.base import QuantLayer
from dqc.layers.conv import QuantConv2d
from dqc.layers.linear import QuantLinear

REPLACEMENTS: dict[type[nn.Module], type[QuantLayer]] = {nn.Linear: QuantLinear, nn.Conv2d: QuantConv2d}

__all__ = ["REPLACEMENTS", "QuantConv2d", "QuantLayer", "QuantLinear"]
