"""Storage that survives casts, offload hooks and loaders, shared by the quantized layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from dqc.layers.product import dense_weight
from dqc.layers.weight_view import WeightView, refuse_write
from dqc.quant_methods import Fields, QuantSpec

# Floats are held as integers of the same width, because `.to(dtype)` and diffusers' loader round every float.
STORAGE_DTYPES = {torch.float8_e4m3fn: torch.uint8, torch.bfloat16: torch.int16, torch.float32: torch.int32}


def freeze(tensor: Tensor) -> nn.Parameter:
    """A Parameter rather than a buffer, which some offload hooks leave behind."""
    return nn.Parameter(tensor.view(STORAGE_DTYPES.get(tensor.dtype, tensor.dtype)), requires_grad=False)


class QuantLayer(nn.Module):
    spec: QuantSpec
    # The dtype that the dense layer would have. peft and Z-Image read this name.
    compute_dtype: torch.dtype
    weight_shape: tuple[int, ...]
    weight_codes: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, dense: nn.Linear | nn.Conv2d, spec: QuantSpec, fields: Fields) -> None:
        """Take over `dense`'s settings, bias and hooks, but not its weight."""
        nn.Module.__init__(self)
        vars(self).update({name: value for name, value in vars(dense).items() if name != "_parameters"})
        self.spec = spec
        self.compute_dtype = dense.weight.dtype
        self.weight_shape = tuple(dense.weight.shape)
        self._true_dtypes = {field: tensor.dtype for field, tensor in fields.items()}
        for field, tensor in fields.items():
            self.register_parameter(field, freeze(tensor))
        self.register_parameter("bias", dense.bias)  # type: ignore[arg-type]

    @property
    def fields(self) -> Fields:
        """Views of the stored tensors in their true dtypes."""
        return {field: getattr(self, field).view(dtype) for field, dtype in self._true_dtypes.items()}

    @property
    def kernel(self) -> str:
        """What runs this layer on the device that it was last prepared for."""
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        columns = math.prod(self.weight_shape[1:])
        return dense_weight(self.spec, self.fields, columns, dtype or self.compute_dtype).reshape(self.weight_shape)

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.dequantize()  # The compiler drops this where only the dtype is read.
        like = torch.empty(self.weight_shape, dtype=self.compute_dtype, device="meta")
        return WeightView(like, self.weight_codes.device, self.dequantize)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_storage(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            # `.type(dtype)` casts integers too.
            return moved if tensor.is_floating_point() or moved.dtype == tensor.dtype else tensor.to(moved.device)

        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight_codes.device)).dtype
        return super()._apply(keep_storage, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, method={self.spec.label}"
