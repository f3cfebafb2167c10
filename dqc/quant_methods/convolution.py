"""A convolution's weight as the matrix that is quantized. It has a row for each output channel, and these columns:

    "dense"          input channels × taps, as torch holds it. Such a layer is weight-only.
    "channels_last"  taps × input channels, so that the rotation mixes only what one pixel holds.
    "upsampling"     2×2 phases × 2×2 taps × input channels, for a 3×3 layer that follows nearest upsampling by two.

After such upsampling, two of each three taps read the same pixel. Added together, they need 4 multiplications for 9.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dqc.quant_methods.methods import METHODS
from dqc.quant_methods.rotation import group_for, rotate
from dqc.quant_methods.scheme import Quantized
from dqc.quant_methods.spec import Layout, QuantSpec

UPSAMPLING_TAPS = 16
# Rounding errors are counted in integers, this many to a code, so that every device makes the same choices.
ERROR_UNIT = 1 << 12


def can_convolve(spec: QuantSpec) -> bool:
    """Whether a convolution can quantize its activations as the spec says."""
    int8 = replace(METHODS["int8"], rotation=spec.weights.rotation)
    return spec.weights == spec.activations == int8 and not spec.is_calibrated


def spec_for_convolution(spec: QuantSpec, in_channels: int, follows_upsampling: bool) -> QuantSpec:
    layout: Layout = "upsampling" if follows_upsampling else "channels_last"
    return replace(spec.rotated(group_for(spec.weights.rotation, in_channels)), layout=layout)


def columns_of(weight_shape: tuple[int, ...], layout: Layout) -> int:
    return weight_shape[1] * (UPSAMPLING_TAPS if layout == "upsampling" else torch.Size(weight_shape[2:]).numel())


def matrix_of_weight(weight: Tensor, layout: Layout) -> Tensor:
    if layout == "upsampling":
        merged = _merge(_merge(weight.float(), 3), 2)  # [out, in, 4, 4]
        return merged.unflatten(3, (2, 2)).unflatten(2, (2, 2)).permute(0, 2, 4, 3, 5, 1).flatten(1)
    return (weight.movedim(1, -1) if layout == "channels_last" else weight).flatten(1)


def weight_of_matrix(matrix: Tensor, weight_shape: tuple[int, ...], layout: Layout) -> Tensor:
    out_channels, in_channels, *taps = weight_shape
    if layout == "upsampling":
        merged = matrix.view(out_channels, 2, 2, 2, 2, in_channels).permute(0, 5, 1, 3, 2, 4)
        return _unmerge(_unmerge(merged.reshape(out_channels, in_channels, 4, 4), 3), 2)
    if layout == "channels_last":
        return matrix.view(out_channels, *taps, in_channels).movedim(-1, 1).contiguous()
    return matrix.reshape(weight_shape)


def balanced(nearest: Quantized, matrix: Tensor, taps: int, channels: int) -> Quantized:
    """Round a few codes the other way, so that the sum over each run of taps is the nearest to the true one.

    Neighbouring pixels are alike, so that sum matters most. It gains Stable Diffusion's decoder 1 to 2 dB.
    """
    shape = len(matrix), -1, taps, channels
    codes = nearest.codes.clone().view(shape)
    errors = (rotate(matrix, nearest.scheme.rotation) / nearest.scales).view(shape).sub_(codes).mul_(ERROR_UNIT).int()
    owed = (errors.sum(2, keepdim=True, dtype=torch.int32) + ERROR_UNIT // 2) // ERROR_UNIT
    step, count = owed.sign(), owed.abs()
    # The taps that were nearest to rounding that way go first, and of equals the last.
    priority = errors.mul_(step * taps).add_(torch.arange(taps, dtype=torch.int32, device=matrix.device)[:, None])
    for turn in range(int(count.max())):
        is_next = priority == priority.amax(2, keepdim=True)
        codes += is_next * (step * (count > turn)).to(codes.dtype)
        priority.masked_fill_(is_next, -ERROR_UNIT * taps)
    return replace(nearest, codes=codes.view(nearest.codes.shape))


def transposed_weight(weight: Tensor) -> Tensor:
    """The merged taps as the weight of a transposed convolution with a stride of 2 and a padding of 1."""
    order = [3, 1, 2, 0]
    return _merge(_merge(weight.float(), 3), 2)[:, :, order][..., order].transpose(0, 1).to(weight.dtype)


def _merge(weight: Tensor, dim: int) -> Tensor:
    """The two taps of even outputs, and then those of odd ones."""
    first, middle, last = weight.unbind(dim)
    return torch.stack((first, middle + last, first + middle, last), dim)


def _unmerge(merged: Tensor, dim: int) -> Tensor:
    """Rounding leaves the two phases' totals unequal, so this is the nearest in least squares."""
    first, late, early, last = merged.unbind(dim)
    excess = (first + late - early - last) / 4
    return torch.stack((first - excess, (late + early - first - last) / 2, last + excess), dim)
