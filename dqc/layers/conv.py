"""The quantized `nn.Conv2d` and `nn.Conv3d`. A layer is W8A8, unless its spec's layout is "dense"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.backends import convolution
from dqc.backends.convolution.problem import ConvolutionProblem
from dqc.backends.hardware import cpu_has_bf16
from dqc.errors import DqcError
from dqc.kernels.convolution import UPSAMPLING, Geometry, Norm, Operands, Triple, dense_convolution, result_shape
from dqc.layers.base import QuantLayer
from dqc.layers.product import dense_weight, require_same_device
from dqc.layers.weight_pieces import WeightSource
from dqc.models.mixins import original_class
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.convolution import can_convolve, columns_of, matrix_of_weight, weight_of_matrix
from dqc.quant_methods.scheme import narrow_to

KERNEL = "dense convolution (emulated)"
# Without BF16 instructions, a CPU convolves FP32 several times faster.
_FAST_CPU_DTYPES = (torch.float32, torch.float64, *([torch.bfloat16] if cpu_has_bf16() else []))
# One for all axes, or one for each.
Sizes = int | Sequence[int]


class QuantConv(QuantLayer, nn.modules.conv._ConvNd):  # type: ignore[override, misc]
    # All that it holds beyond the original's. A subclass has settings of its own, which dequantizing must keep.
    ATTRIBUTES = ("spec", "compute_dtype", "weight_shape", "_true_dtypes", "pin")
    pin: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """peft builds an adapter as `type(layer)(channels, rank, ...)`, and must get an unquantized layer."""
        if args and isinstance(args[0], int):
            return original_class(cls)(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, original: nn.Module, spec: QuantSpec, fields: Fields) -> None:
        super().__init__(original, spec, fields)
        is_sound = can_convolve(spec) and self.groups == 1 and self.in_channels % max(spec.weights.rotation, 1) == 0
        if not (self.is_weight_only or is_sound) or (spec.layout == "upsampling" and self.kernel_size != (3, 3)):
            raise DqcError(f"{original} cannot be {self.coding}, as its config says. Quantize the model again.")

    @property
    def is_weight_only(self) -> bool:
        return self.spec.layout == "dense"

    @property
    def kernel(self) -> str:
        if self.is_weight_only:
            return KERNEL
        return convolution.expected(self.problem(self.weight_codes.device, self.compute_dtype), self.pin).kernel.label

    def problem(self, device: torch.device, dtype: torch.dtype) -> ConvolutionProblem:
        geometry = UPSAMPLING if self.spec.layout == "upsampling" else self.geometry(self.stride, 0, self.dilation)
        sizes = self.in_channels, self.out_channels, self.spec.weights.rotation
        return ConvolutionProblem(
            *sizes, geometry.taps, geometry.stride, geometry.dilation, geometry.zoom, dtype, device
        )

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Choose the kernel for where the layer will run."""
        if device.type != "meta" and not self.is_weight_only:
            convolution.choose(self.problem(device, dtype), self.pin)

    @property
    def columns(self) -> int:
        return columns_of(self.weight_shape, self.spec.layout)

    def as_matrix(self, source: WeightSource) -> WeightSource:
        def read(start: int, stop: int) -> Tensor:
            return matrix_of_weight(source.read(start, stop).reshape(-1, *self.weight_shape[1:]), self.spec.layout)

        taps = {"channels_last": math.prod(self.weight_shape[-2:]), "upsampling": 4}.get(self.spec.layout, 1)
        return WeightSource(
            source.name, source.rows, self.columns, read, (taps, self.in_channels) if taps > 1 else None
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix = dense_weight(self.spec, self.fields, self.columns, torch.float32)
        return narrow_to(weight_of_matrix(matrix, self.weight_shape, self.spec.layout), dtype or self.compute_dtype)

    def forward(self, input: Tensor, upsample: bool = False) -> Tensor:
        """With `upsample`, a layer whose layout is "upsampling" does the nearest upsampling that comes before it."""
        if upsample:
            return self.convolve(input, self.bias, UPSAMPLING)
        if self.spec.layout != "channels_last" or is_patched(self):
            return self._dequantized(input)
        if self.padding_mode == "zeros":
            return self.convolve(input, self.bias, self.geometry(self.stride, self.padding, self.dilation))
        padded = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return self.convolve(padded, self.bias, self.geometry(self.stride, 0, self.dilation))

    def geometry(self, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Geometry:
        """From the arguments of `F.conv2d` or `F.conv3d`."""
        taps, gaps = self._triple(self.weight_shape[2:], 1), self._triple(dilation, 1)
        if padding == "same":
            totals = [gap * (count - 1) for count, gap in zip(taps, gaps, strict=True)]
            before = totals[0] // 2, totals[1] // 2, totals[2] // 2
            after = totals[0] - before[0], totals[1] - before[1], totals[2] - before[2]
        else:
            before = after = self._triple(0 if isinstance(padding, str) else padding, 0)
        return Geometry(taps, self._triple(stride, 1), gaps, before, after)

    def convolve(
        self, input: Tensor, bias: Tensor | None, geometry: Geometry,
        norm: Norm | None = None, residual: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """W8A8, on tensors shaped as torch's layer has them. No gradient passes a `norm` or reaches a `residual`."""
        rank = len(self.weight_shape)
        if input.ndim == rank - 1:
            return self.convolve(input[None], bias, geometry)[0]
        if input.ndim != rank or input.shape[1] != self.in_channels:
            raise RuntimeError(
                f"The input is {list(input.shape)}, but this layer's weight is {list(self.weight_shape)}."
            )
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        fields, x = self.fields, _as_video(input)
        for tensor in (fields["weight_codes"], *(norm[:1] if norm else ())):
            require_same_device(x, tensor)
        shape = result_shape(x, self.out_channels, geometry)
        if min(shape[1:]) < 1 or min(x.shape[1:]) < 1:
            raise RuntimeError(f"The input is {list(input.shape)}, which is smaller than this layer's kernel.")
        weight = fields["weight_codes"], fields["weight_scale"]
        added = None if residual is None else _as_video(residual).expand(shape)
        operands = Operands(x, *weight, bias, self.spec.weights.rotation, geometry, norm, added)
        if x.is_meta or shape[0] == 0:
            result = x.new_empty(shape)
        elif torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            result = _StraightThrough.apply(x, bias, self, operands)
        else:
            result = convolution.convolve(operands, self.pin)
        result = (result if rank == 5 else result[:, 0]).movedim(-1, 1)
        # As torch does, it keeps the input's memory format, since models call `view` on the result.
        return result if input.stride(1) == 1 and self.in_channels > 1 else result.contiguous()

    def _dequantized(self, input: Tensor) -> Tensor:
        weight = self.dequantize(input.dtype)
        require_same_device(input, weight)
        dtype = torch.float32 if input.is_cpu and input.dtype not in _FAST_CPU_DTYPES else input.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        result = self._conv_forward(input.to(dtype), weight.to(dtype), bias)
        return result if dtype == input.dtype else narrow_to(result, input.dtype)

    def _triple(self, sizes: Sizes, for_one_frame: int) -> Triple:
        given, axes = [sizes] if isinstance(sizes, int) else list(sizes), len(self.weight_shape) - 2
        frames, rows, columns = [for_one_frame] * (3 - axes) + given * (axes // len(given))
        return frames, rows, columns


class QuantConv2d(QuantConv, nn.Conv2d):  # type: ignore[override, misc]
    pass


class QuantConv3d(QuantConv, nn.Conv3d):  # type: ignore[override, misc]
    pass


def is_patched(layer: nn.Module) -> bool:
    """Scripts for seamless textures give a layer a `_conv_forward` of its own, which takes the dense weight."""
    return "_conv_forward" in layer.__dict__


def _as_video(tensor: Tensor) -> Tensor:
    """A view as [samples, frames, rows, columns, channels]."""
    return (tensor if tensor.ndim == 5 else tensor[:, :, None]).movedim(1, -1)


class _StraightThrough(torch.autograd.Function):
    """Rounding has a zero gradient, so pass on that of the dequantized layer. Only the weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: QuantConv, operands: Operands) -> Tensor:
        ctx.layer, ctx.geometry, ctx.shape = layer, operands.geometry, x.shape
        return convolution.convolve(operands, layer.pin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        layer, (for_x, for_bias, _, _) = ctx.layer, ctx.needs_input_grad
        x_gradient = None
        if for_x:
            matrix = dense_weight(layer.spec, layer.fields, layer.columns, gradient.dtype)
            # The map is linear, so any point gives its gradient.
            _, pull_back = torch.func.vjp(
                lambda x: dense_convolution(x, matrix, ctx.geometry), gradient.new_zeros(ctx.shape)
            )[:2]
            (x_gradient,) = pull_back(gradient)
        return x_gradient, gradient.sum((0, 1, 2, 3)) if for_bias else None, None, None
