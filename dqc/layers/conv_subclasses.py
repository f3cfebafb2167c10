"""Quantize a convolution that has a `forward` of its own, such as a video VAE's causal one, and keep that `forward`.

The quantized class goes between the subclass and torch's, so that `super().forward` reaches it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dqc.layers.conv import QuantConv, QuantConv2d, QuantConv3d
from dqc.layers.weight_view import WeightView
from dqc.models.mixins import joined, original_class


def quantized_class(layer: nn.Conv2d | nn.Conv3d) -> type[QuantConv] | None:
    """None if the layer computes its weight, as under `weight_norm`, or has other parameters."""
    kind, quantized = type(layer), QuantConv2d if isinstance(layer, nn.Conv2d) else QuantConv3d
    if kind in (nn.Conv2d, nn.Conv3d):
        return quantized
    if {name for name, _ in layer.named_parameters()} - {"bias"} != {"weight"} or isinstance(layer, QuantConv):
        return None
    bodies = [vars(subclass) for subclass in kind.__mro__[: kind.__mro__.index(original_class(quantized))]]
    forwards = [inspect.unwrap(body["forward"]) for body in bodies if "forward" in body]
    if any("_conv_forward" in body for body in bodies) or not all(map(inspect.isfunction, forwards)):
        return None
    reads_weight = any("weight" in forward.__code__.co_names for forward in forwards)
    return joined(f"Quant{kind.__name__}", _ReadsItsWeight if reads_weight else _Subclass, kind, quantized)


class _Subclass:
    __init__ = QuantConv.__init__


class _ReadsItsWeight(_Subclass):
    """For a `forward` that calls `F.conv3d(x, self.weight)` itself. A compiled graph could not tell that weight."""

    @torch.compiler.disable
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _Rerouting(self):
            return super().forward(*args, **kwargs)  # type: ignore[misc]


class _Rerouting(TorchFunctionMode):
    """Meanwhile, the layer itself runs each convolution with its weight."""

    def __init__(self, layer: QuantConv) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = func in (F.conv2d, F.conv3d) and self.layer.spec.layout == "channels_last"
        result = self._convolve(*args, **kwargs or {}) if is_convolution else None
        return func(*args, **kwargs or {}) if result is None else result

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None,
        stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    ) -> Tensor | None:  # fmt: skip
        if groups != 1 or not (isinstance(weight, WeightView) and weight._read == self.layer.dequantize):
            return None
        return self.layer.convolve(input, bias, self.layer.geometry(stride, padding, dilation))
