"""The quantized `nn.Conv2d`, always weight-only."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dqc.backends.hardware import cpu_has_bf16
from dqc.layers.base import QuantLayer
from dqc.layers.product import require_same_device
from dqc.quant_methods.scheme import narrow_to

KERNEL = "dense convolution (emulated)"
# Without BF16 instructions, a CPU convolves FP32 several times faster.
_FAST_CPU_DTYPES = (torch.float32, torch.float64, *([torch.bfloat16] if cpu_has_bf16() else []))


class QuantConv2d(QuantLayer, nn.Conv2d):  # type: ignore[override, misc]
    """The weight is stored as the matrix [output channels, input channels × height × width]."""

    @property
    def kernel(self) -> str:
        return KERNEL

    def forward(self, input: Tensor) -> Tensor:
        weight = self.dequantize(input.dtype)
        require_same_device(input, weight)
        dtype = torch.float32 if input.is_cpu and input.dtype not in _FAST_CPU_DTYPES else input.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        result = self._conv_forward(input.to(dtype), weight.to(dtype), bias)
        return result if dtype == input.dtype else narrow_to(result, input.dtype)
