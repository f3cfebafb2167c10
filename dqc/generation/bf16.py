"""BF16's results at FP32's speed, on a CPU without BF16 instructions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dqc.backends.hardware import cpu_has_bf16

# BF16 hardware sums these in FP32 and rounds once, so computing them in FP32 differs only in the order of the sums.
PRODUCTS = (
    F.linear,
    F.conv1d,
    F.conv2d,
    F.conv3d,
    F.conv_transpose2d,
    F.conv_transpose3d,
    F.scaled_dot_product_attention,
    torch.matmul,
    torch.bmm,
    torch.baddbmm,
    Tensor.matmul,
    Tensor.__matmul__,
)


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16 and not cpu_has_bf16()


def fast_bf16(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return WidenedProducts() if is_emulated(device, dtype) else nullcontext()


class WidenedProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Mixed dtypes are left to torch, which refuses them here as it would on any other device.
        if func not in PRODUCTS or "out" in kwargs or not all(map(_is_bf16, [*args, *kwargs.values()][:2])):
            return func(*args, **kwargs)
        return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()}).bfloat16()


def _is_bf16(value: Any) -> bool:
    """A subclass, such as another tool's quantized weight, multiplies in its own way."""
    return type(value) in (Tensor, nn.Parameter) and value.dtype == torch.bfloat16


def _widen(value: Any) -> Any:
    return value.float() if _is_bf16(value) else value
