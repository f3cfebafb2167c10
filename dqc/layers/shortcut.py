"""A small INT8 product on a CPU as one call into C++. It gives the bits that `product.multiply` does.

On the usual way, Python takes longer than such a matmul, and `int8` would be slower than FP32.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.backends import Backend, Problem
from dqc.backends.cpu import CpuFloat
from dqc.kernels.cpu import int8_rows, library
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.rotation import group_for

# Beyond so many multiplications, VNNI's faster matmul is worth Python's time.
MOST_PRODUCTS = 1 << 23
# Each thread keeps a copy of its last input, to quantize it once for Q, K and V.
MOST_INPUT_VALUES = 1 << 17
DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class Shortcut:
    dtype: torch.dtype
    out_features: int
    in_features: int
    rotation_group: int
    is_weight_only: bool

    @classmethod
    def of(cls, spec: QuantSpec, problem: Problem, backend: Backend) -> Shortcut | None:
        """None unless it would compute just what `backend` does."""
        has_extras = spec.smoothing or spec.low_rank or spec.static_activations or spec.wide_steps
        if has_extras or problem.device.type != "cpu" or not int8_rows.covers(spec.weights):
            return None
        if spec.activations is None:
            is_alike = type(backend) is CpuFloat and problem.dtype == torch.float32
        else:
            is_alike = backend.native and int8_rows.covers(spec.activations) and problem.dtype in DTYPES
        sizes = problem.out_features, problem.in_features, group_for(spec.weights.rotation, problem.in_features)
        return cls(problem.dtype, *sizes, spec.activations is None) if is_alike else None

    def takes(self, x: Tensor) -> bool:
        is_small = 0 < (values := x.numel()) <= MOST_INPUT_VALUES and values * self.out_features <= MOST_PRODUCTS
        return is_small and type(x) is Tensor and x.dtype is self.dtype

    def multiply(self, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        """[..., in] -> [..., out]. The codes and scales are as the layer stores them."""
        result = torch.empty(*x.shape[:-1], self.out_features, dtype=torch.float32, device="cpu")
        bias = None if bias is None else int8_rows.as_fp32(bias).contiguous()
        tensors = x.contiguous(), codes.contiguous(), scales.contiguous(), bias, result
        sizes = x.numel() // self.in_features, self.out_features, self.in_features, self.rotation_group
        is_bf16 = self.dtype is torch.bfloat16
        if self.is_weight_only:
            library.call("weight_only_int8_layer", *tensors, *sizes)
        else:
            library.call("int8_layer", *tensors, *sizes, int(is_bf16))
        return result.bfloat16() if is_bf16 else result
