"""A quantized linear map, from its spec and its stored tensors. dqc's layer and vLLM's both run this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import Backend, Problem
from dqc.backends.base import for_matmul
from dqc.backends.cpu import CpuFloat
from dqc.kernels.cpu import launchers, library
from dqc.quant_methods import Quantized, QuantSpec, Scheme
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.scheme import StaticScheme, narrow_to
from dqc.quant_methods.weight import input_scheme, quantized_of

# Beyond so many multiplications, VNNI's faster matmul is worth Python's time.
MOST_PRODUCTS = 1 << 23
# Each thread keeps a copy of its last input, to quantize it once for Q, K and V.
MOST_INPUT_VALUES = 1 << 17
DTYPES = (torch.float32, torch.bfloat16)


def multiply(
    backend: Backend, spec: QuantSpec, fields: Mapping[str, Tensor], x: Tensor, bias: Tensor | None, wide: bool = False
) -> Tensor:
    """[rows, in] -> [rows, out], in `x`'s dtype."""
    scheme, weight = input_scheme(spec, fields, wide), quantized_of(spec, fields, x.shape[1])
    require_same_device(x, weight.codes)
    inputs = x * fields["mul_scale"] if spec.smoothing else x
    # A native backend rotates as it quantizes, and never holds the rotated values in 16 bits.
    can_grow = spec.smoothing or (spec.weights.rotation and not backend.native)
    if can_grow and x.dtype == torch.float16 and not isinstance(scheme, StaticScheme):
        group = group_for(spec.weights.rotation, x.shape[1])
        shrink = _fp16_headroom(inputs, group, scheme)
        result = _product(backend, inputs / shrink, scheme, weight, None, x.dtype) * shrink
        result = narrow_to(result if bias is None else result.add_(bias), x.dtype)
    elif spec.smoothing or scheme is None:
        result = _product(backend, inputs, scheme, weight, bias, x.dtype)
    else:
        result = backend.linear(x, scheme, weight, bias)
    if spec.low_rank:
        dense = for_matmul(x)
        down, up = fields["low_rank_down"].to(dense.dtype), fields["low_rank_up"].to(dense.dtype)
        result = narrow_to(torch.addmm(result.to(dense.dtype), F.linear(dense, down), up.T), x.dtype)
    return result.contiguous()


def require_same_device(x: Tensor, weight: Tensor) -> None:
    """Some of torch's ops take a weight on the meta device without a word, and return uninitialized memory."""
    if x.device != weight.device and not x.is_meta:
        raise RuntimeError(f"The input is on {x.device}, but a weight is on {weight.device}. Move both to one device.")


def dense_weight(spec: QuantSpec, fields: Mapping[str, Tensor], columns: int, dtype: torch.dtype) -> Tensor:
    """The same map as one dequantized matrix."""
    weight = launchers.rotate_quickly(quantized_of(spec, fields, columns).dequantize(), spec.weights.rotation)
    if spec.smoothing:
        weight = weight * fields["mul_scale"]
    if spec.low_rank:
        weight = torch.addmm(weight, fields["low_rank_up"].float(), fields["low_rank_down"].float())
    return narrow_to(weight, dtype)


def _product(
    backend: Backend, inputs: Tensor, scheme: Scheme | None, weight: Quantized, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if scheme is None and weight.scheme.rotation:  # Otherwise the rotation is a part of quantizing.
        inputs = backend.rotate(inputs, weight.scheme.rotation)
    return backend.linear(inputs if inputs.dtype == dtype else narrow_to(inputs, dtype), scheme, weight, bias)


def _fp16_headroom(inputs: Tensor, group: int, scheme: Scheme | None) -> Tensor:
    """Powers of two to divide the rows by, so that they fit FP16 once rotated. For all but huge rows it is 1."""
    largest = inputs.abs().amax(dim=(0, 1) if scheme and scheme.has_tensor_scale else 1, keepdim=True).float()
    # A Hadamard rotation can gather a whole group into one value, which then grows by the root of the group's size.
    excess = largest * (max(group, 1) ** 0.5 / torch.finfo(torch.float16).max)
    return excess.clamp_min(1).log2().ceil().exp2()


@dataclass(frozen=True)
class Shortcut:
    """A small INT8 product on a CPU as one call into C++, with the bits of `multiply`, whose Python takes longer."""

    dtype: torch.dtype
    out_features: int
    in_features: int
    rotation_group: int
    is_weight_only: bool

    @classmethod
    def of(cls, spec: QuantSpec, problem: Problem, backend: Backend) -> Shortcut | None:
        """None unless it would compute just what `backend` does."""
        has_extras = spec.smoothing or spec.low_rank or spec.static_activations or spec.wide_steps
        if has_extras or problem.device.type != "cpu" or not launchers.covers(spec.weights):
            return None
        if spec.activations is None:
            is_alike = type(backend) is CpuFloat and problem.dtype == torch.float32
        else:
            is_alike = backend.native and launchers.covers(spec.activations) and problem.dtype in DTYPES
        sizes = problem.out_features, problem.in_features, group_for(spec.weights.rotation, problem.in_features)
        return cls(problem.dtype, *sizes, spec.activations is None) if is_alike else None

    def takes(self, x: Tensor) -> bool:
        is_small = 0 < (values := x.numel()) <= MOST_INPUT_VALUES and values * self.out_features <= MOST_PRODUCTS
        return is_small and type(x) is Tensor and x.dtype is self.dtype

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        """[..., in] -> [..., out]. The codes and scales are as the layer stores them."""
        result = torch.empty(*x.shape[:-1], self.out_features, dtype=torch.float32, device="cpu")
        bias = None if bias is None else launchers.as_fp32(bias).contiguous()
        tensors = x.contiguous(), codes.contiguous(), scales.contiguous(), bias, result
        sizes = x.numel() // self.in_features, self.out_features, self.in_features, self.rotation_group
        is_bf16 = self.dtype is torch.bfloat16
        if self.is_weight_only:
            library.call("weight_only_int8_layer", *tensors, *sizes)
        else:
            library.call("int8_layer", *tensors, *sizes, int(is_bf16))
        return result.bfloat16() if is_bf16 else result
