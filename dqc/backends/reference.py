"""The definition of a quantized layer's result. Every other backend is checked against it."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from dqc.backends.base import Backend, Problem
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.scheme import narrow_to


class Reference(Backend):
    name = "reference"
    native = False

    def refusal(self, problem: Problem) -> None:
        return None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x.float() if activations is None else activations.fake_quantize(x)
        return narrow_to(F.linear(inputs, weight.dequantize(), None if bias is None else bias.float()), x.dtype)
