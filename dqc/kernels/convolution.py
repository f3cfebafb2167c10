"""The definition of a W8A8 convolution, which its kernels are held to.

Each pixel's channels are rotated and rounded to INT8 under that pixel's own scale. So a kernel sums one tap at a time
in integers, and scales each of those sums before it adds the next. quant_methods/convolution.py has the weight's side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods import METHODS
from dqc.quant_methods.scheme import narrow_to

# For frames, rows and columns. A picture is a video of one frame.
Triple = tuple[int, int, int]
# [samples, pixels, channels] -> each channel's mean and variance, as [samples, channels].
Moments = Callable[[Tensor], tuple[Tensor, Tensor]]


class Axis(NamedTuple):
    """As the kernels take it. `outputs` does not count the zoom."""

    length: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int


class Geometry(NamedTuple):
    taps: Triple
    stride: Triple
    dilation: Triple
    # Zeros, at the start and at the end of each axis.
    before: Triple
    after: Triple
    # At 2, the weight has a set of taps for each of 2×2 outputs, and each set starts one pixel after the last.
    zoom: int = 1

    def axes(self, lengths: Sequence[int]) -> list[Axis]:
        axes = []
        for length, taps, stride, dilation, before, after in zip(lengths, *self[:5], strict=True):
            outputs = (before + length + after - dilation * (taps - 1) - 1) // stride + 1
            axes.append(Axis(length, outputs, taps, stride, dilation, before))
        return axes


# Nearest upsampling by two, and then a 3×3 convolution.
UPSAMPLING = Geometry((1, 2, 2), (1, 1, 1), (1, 1, 1), (0, 1, 1), (0, 0, 0), zoom=2)


class Norm(NamedTuple):
    """It comes before the convolution, and SiLU follows it."""

    # Each is [channels].
    weight: Tensor
    bias: Tensor | None
    # As in GroupNorm. With none, each pixel is brought to a length of 1 instead.
    groups: int = 0
    eps: float = 0.0


class Operands(NamedTuple):
    # [samples, frames, rows, columns, channels], as is the result.
    x: Tensor
    # [out channels, zoom × zoom × taps × channels], and [out channels, 1].
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    # The group, which divides the channels, or 0.
    rotation: int
    geometry: Geometry
    norm: Norm | None = None
    # It is added to the result.
    residual: Tensor | None = None


def result_shape(x: Tensor, out_channels: int, geometry: Geometry) -> tuple[int, ...]:
    frames, rows, columns = (axis.outputs for axis in geometry.axes(x.shape[1:4]))
    return x.shape[0], frames, rows * geometry.zoom, columns * geometry.zoom, out_channels


def empty_result(operands: Operands) -> Tensor:
    return operands.x.new_empty(result_shape(operands.x, operands.codes.shape[0], operands.geometry))


def reference_convolution(operands: Operands, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dequantized values are multiplied in `dtype`."""
    x, scheme = operands.x, replace(METHODS["int8"], rotation=operands.rotation)
    values = x if operands.norm is None else normalized(x, operands.norm)
    inputs = scheme.fake_quantize(values.reshape(-1, x.shape[-1])).to(dtype).view(x.shape)
    result = dense_convolution(inputs, (operands.codes * operands.scales).to(dtype), operands.geometry).float()
    for term in (operands.bias, operands.residual):
        if term is not None:
            result += term
    return narrow_to(result, x.dtype).contiguous()


def dense_convolution(x: Tensor, matrix: Tensor, geometry: Geometry) -> Tensor:
    """In floats, with the input and the weight laid out as in `Operands`."""
    zoom, channels = geometry.zoom, x.shape[-1]
    weights = matrix.view(len(matrix), zoom, zoom, *geometry.taps, channels)

    def phase(down: int, across: int) -> Tensor:
        (front, top, left), (back, bottom, right) = geometry.before, geometry.after
        padded = F.pad(x, (0, 0, left - across, right + across, top - down, bottom + down, front, back)).movedim(-1, 1)
        weight = weights[:, down, across].movedim(-1, 1)
        if padded.shape[2] == weight.shape[2] == 1:  # Libraries are faster in two dimensions.
            picture = F.conv2d(padded[:, :, 0], weight[:, :, 0], None, geometry.stride[1:], 0, geometry.dilation[1:])
            return picture[:, :, None].movedim(1, -1)
        return F.conv3d(padded, weight, None, geometry.stride, 0, geometry.dilation).movedim(1, -1)

    if zoom == 1:
        return phase(0, 0)
    rows = [torch.stack([phase(down, across) for across in range(zoom)], 4).flatten(3, 4) for down in range(zoom)]
    return torch.stack(rows, 3).flatten(2, 3)


def normalized(x: Tensor, norm: Norm) -> Tensor:
    """The norm and SiLU, in FP32."""
    pixels = x.float().flatten(1, 3)
    gains, shifts = gains_and_shifts(pixels, norm, channel_moments)
    values = pixels if norm.groups else F.normalize(pixels, dim=-1)
    return F.silu(torch.addcmul(shifts[:, None], values, gains[:, None]), inplace=True).view(x.shape)


def gains_and_shifts(pixels: Tensor, norm: Norm, moments: Moments) -> tuple[Tensor, Tensor]:
    """For [samples, pixels, channels]: what the norm multiplies and adds, each as FP32 [samples, channels]."""
    samples, _, channels = pixels.shape
    gains = norm.weight.float().expand(samples, channels)
    shifts = torch.zeros_like(gains) if norm.bias is None else norm.bias.float().expand(samples, channels)
    if norm.groups:
        means, variances = (moment.view(samples, norm.groups, -1) for moment in moments(pixels))
        spread, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        gains = gains.view(means.shape) * (variances.mean(2, keepdim=True) + spread + norm.eps).rsqrt()
        shifts = shifts.view(means.shape) - mean * gains
    return gains.float().reshape(samples, channels).contiguous(), shifts.float().reshape(samples, channels).contiguous()


def channel_moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    deviations, means = torch.std_mean(pixels, 1, correction=0)  # A variance could overflow FP16.
    return means.float(), deviations.float().square()
