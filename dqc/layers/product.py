"""A quantized linear map, from its spec and its stored tensors. dqc's layer and vLLM's both run this."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import Backend
from dqc.kernels.cpu.int8_rows import rotate_quickly
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.scheme import narrow_to
from dqc.quant_methods.weight import input_scheme, quantized_of


def multiply(
    backend: Backend, spec: QuantSpec, fields: Mapping[str, Tensor], x: Tensor, bias: Tensor | None, wide: bool = False
) -> Tensor:
    """[rows, in] -> [rows, out], in `x`'s dtype."""
    inputs, scheme = x, input_scheme(spec, fields, wide)
    if spec.smoothing:
        inputs = narrow_to(inputs * fields["mul_scale"], x.dtype)
    if scheme is None and spec.weights.rotation:  # Otherwise the rotation is a part of quantizing.
        inputs = narrow_to(rotate_quickly(_for_matmul(inputs), spec.weights.rotation), x.dtype)
    result = backend.linear(inputs, scheme, quantized_of(spec, fields, x.shape[1]), bias)
    if spec.low_rank:
        dense = _for_matmul(x)
        down, up = fields["low_rank_down"].to(dense.dtype), fields["low_rank_up"].to(dense.dtype)
        result = narrow_to(torch.addmm(result.to(dense.dtype), F.linear(dense, down), up.T), x.dtype)
    return result.contiguous()


def dense_weight(spec: QuantSpec, fields: Mapping[str, Tensor], columns: int, dtype: torch.dtype) -> Tensor:
    """The same map as one matrix."""
    weight = rotate_quickly(quantized_of(spec, fields, columns).dequantize(), spec.weights.rotation)
    if spec.smoothing:
        weight = weight * fields["mul_scale"]
    if spec.low_rank:
        weight = torch.addmm(weight, fields["low_rank_up"].float(), fields["low_rank_down"].float())
    return narrow_to(weight, dtype)


def _for_matmul(x: Tensor) -> Tensor:
    """FP16 could overflow on the way, and most CPUs multiply BF16 slowly."""
    return x.float() if x.is_cpu or x.dtype == torch.float16 else x
