"""Storage that survives casts, offload hooks and loaders, shared by the quantized layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from dqc.layers.product import dense_weight
from dqc.layers.weight_pieces import WeightSource
from dqc.layers.weight_view import WeightView, refuse_write
from dqc.quant_methods import METHODS, Fields, QuantSpec
from dqc.quant_methods.rotation import GROUPS, group_for

# Floats are held as integers of the same width, because `.to(dtype)` and diffusers' loader round every float.
STORAGE_DTYPES = {torch.float8_e4m3fn: torch.uint8, torch.bfloat16: torch.int16, torch.float32: torch.int32}
# In each layer's entry of a state dict's metadata.
CODING_KEY = "dqc_coding"
# safetensors drops that metadata, so a layer that is not rotated as its method usually is has this tensor too.
ROTATION_KEY = "weight_rotation"
# And a W8A8 convolution has this one, since its codes have the shape of a weight-only one's, in another order.
CHANNELS_LAST_KEY = "weight_channels_last"
MARKS = (ROTATION_KEY, CHANNELS_LAST_KEY)


def freeze(tensor: Tensor) -> nn.Parameter:
    """A Parameter rather than a buffer, which some offload hooks leave behind."""
    return nn.Parameter(tensor.view(STORAGE_DTYPES.get(tensor.dtype, tensor.dtype)), requires_grad=False)


class QuantLayer(nn.Module):
    spec: QuantSpec
    # The dtype that the unquantized layer would have. peft and Z-Image read this name.
    compute_dtype: torch.dtype
    weight_shape: tuple[int, ...]
    weight_codes: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, original: Any, spec: QuantSpec, fields: Fields) -> None:
        """Take over the original layer's settings, bias and hooks, but not its weight."""
        nn.Module.__init__(self)
        vars(self).update(
            {name: value for name, value in vars(original).items() if name not in ("_parameters", "bias")}
        )
        self.spec = spec
        self.compute_dtype = original.weight.dtype
        self.weight_shape = tuple(original.weight.shape)
        self._true_dtypes = {field: tensor.dtype for field, tensor in fields.items()}
        # First, because some models (Wan) cast their input to the dtype of a module's first parameter.
        self.register_parameter("bias", original.bias)
        for field, tensor in fields.items():
            self.register_parameter(field, freeze(tensor))

    @property
    def fields(self) -> Fields:
        """Views of the stored tensors in their true dtypes."""
        # Every call reads them, and `getattr` on a module is slow. DataParallel's replicas hold plain attributes.
        stored: Any = self._parameters if "weight_codes" in self._parameters else vars(self)
        return {field: stored[field].view(dtype) for field, dtype in self._true_dtypes.items()}

    @property
    def kernel(self) -> str:
        """What runs this layer on the device that it was last prepared for."""
        raise NotImplementedError

    @property
    def coding(self) -> str:
        """What the stored tensors mean, as far as their dtypes and shapes may not show it."""
        return self.coding_with(self.rotation_group)

    def coding_with(self, group: int) -> str:
        order = "" if self.spec.layout == "dense" else " with channels last"
        return self.spec.method + (f" rotated in groups of {group}" if group > 1 else " unrotated") + order

    @property
    def rotation_group(self) -> int:
        return group_for(self.spec.weights.rotation, self.columns)

    @property
    def usual_rotation_group(self) -> int:
        """What a state dict means if it does not say."""
        scheme = METHODS.get(self.spec.method)
        return group_for(GROUPS[0], self.columns) if scheme and scheme.is_rotated_by_default else 0

    @property
    def columns(self) -> int:
        """Of the matrix that is stored."""
        return math.prod(self.weight_shape[1:])

    @staticmethod
    def weight_name(layer_name: str) -> str:
        """The name of this layer's weight in the unquantized model's state dict."""
        return f"{layer_name}.weight"

    def as_matrix(self, source: WeightSource) -> WeightSource:
        """The matrix to quantize, from a source that reads the unquantized weight along its first dimension."""
        return source

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix = dense_weight(self.spec, self.fields, self.columns, dtype or self.compute_dtype)
        return matrix.reshape(self.weight_shape)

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix.removesuffix(".")][CODING_KEY] = self.coding
        if not keep_vars and self.rotation_group != self.usual_rotation_group:  # `keep_vars` asks for the storage.
            destination[prefix + ROTATION_KEY] = torch.tensor([self.rotation_group], device="cpu")
        if not keep_vars and self.spec.layout != "dense":
            destination[prefix + CHANNELS_LAST_KEY] = torch.tensor([1], device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(state, prefix, metadata, strict, *reports)  # type: ignore[no-untyped-call]
        _, unexpected, _ = reports
        for mark in MARKS:
            if prefix + mark in unexpected:
                unexpected.remove(prefix + mark)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_storage(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            # `.type(dtype)` casts integers too.
            return moved if tensor.is_floating_point() or moved.dtype == tensor.dtype else tensor.to(moved.device)

        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device=self.weight_codes.device)).dtype
        return super()._apply(keep_storage, recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, method={self.spec.label}"


def quant_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
