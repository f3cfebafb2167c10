"""Launchers for the C++ convolution. Their twins are in kernels/convolution.py."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from dqc.kernels.convolution import Operands, empty_result, gains_and_shifts
from dqc.kernels.cpu import library
from dqc.quant_methods.scheme import narrow_to

PART = "convolution"
# A sample's pixels are summed in this many parts, whatever the number of threads.
SUMMED_PARTS = 32


class _Convolution(ctypes.Structure):
    _fields_ = (("addresses", ctypes.c_int64 * 7), ("sizes", ctypes.c_int64 * 5), ("axes", ctypes.c_int64 * 6 * 3))


def convolve(operands: Operands, function: str) -> Tensor:
    """`function` is convolve_int16 or convolve_vnni."""
    x, geometry = operands.x, operands.geometry
    if x.dtype not in (torch.float32, torch.bfloat16):
        return narrow_to(convolve(operands._replace(x=x.float()), function), x.dtype)
    codes, pixel_scales = quantize_pixels(operands)
    out, weight, scales = empty_result(operands), operands.codes.contiguous(), operands.scales.contiguous()
    bias = torch.zeros_like(scales) if operands.bias is None else operands.bias.float().contiguous()
    residual = None if operands.residual is None else operands.residual.to(x.dtype).contiguous()
    tensors = codes, pixel_scales, weight, scales, bias, residual, out
    addresses = tuple(0 if tensor is None else library.address(tensor) for tensor in tensors)
    sizes = x.dtype == torch.bfloat16, len(x), x.shape[-1], len(weight), geometry.zoom
    library.call(function, _Convolution(addresses, sizes, tuple(geometry.axes(x.shape[1:4]))), part=PART)
    return out


def quantize_pixels(operands: Operands) -> tuple[Tensor, Tensor]:
    """The codes, shaped as the input, and a scale for each pixel. The input is FP32 or BF16."""
    x, norm = operands.x.contiguous(), operands.norm
    pixels = x.flatten(1, 3)
    gains, shifts = gains_and_shifts(pixels, norm, channel_moments) if norm else (None, None)
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    sizes = x.dtype == torch.bfloat16, *pixels.shape, operands.rotation
    to_unit_length = norm is not None and not norm.groups
    library.call("quantize_pixels", pixels, *sizes, gains, shifts, to_unit_length, codes, scales, part=PART)
    return codes, scales


def channel_moments(pixels: Tensor) -> tuple[Tensor, Tensor]:
    samples, count, channels = pixels.shape
    sums = pixels.new_zeros(samples, SUMMED_PARTS, 2, channels, dtype=torch.float64)
    library.call("sum_channels", pixels, pixels.dtype == torch.bfloat16, *pixels.shape, SUMMED_PARTS, sums, part=PART)
    means, mean_squares = (sums.sum(1) / count).unbind(1)
    return means, (mean_squares - means.square()).clamp_min(0)
