"""Launchers for int8_rows.cpp. Under the compiler their torch twins fuse with their neighbours, unless they rotate."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.kernels.cpu import library
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Scheme
from dqc.quant_methods.rotation import group_for, rotate_by_matmul


def covers(scheme: Scheme) -> bool:
    is_int8_rows = (scheme.element, scheme.scale, scheme.block_rows, scheme.block_columns) == ("int8", "fp32", 1, WHOLE)
    return is_int8_rows and _is_built()


@torch.compiler.assume_constant_result
def _is_built() -> bool:
    return library.obstacle() is None


def _empty(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], 1, dtype=torch.float32)


@operator(_empty)
def quantize_int8_rows(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of `Scheme.quantize`, for a scheme that this file `covers`."""
    name, x = ("quantize_bf16_rows", x) if x.dtype == torch.bfloat16 else ("quantize_fp32_rows", x.float())
    codes, scales = _empty(x, rotation)
    library.call(name, x.contiguous(), *x.shape, group_for(rotation, x.shape[1]), codes, scales)
    return codes, scales


@operator(lambda x, group: x.new_empty(x.shape))
def rotate_groups(x: Tensor, group: int) -> Tensor:
    result = x.new_empty(x.shape)
    library.call("rotate_groups", x.contiguous(), x.numel(), group, result)
    return result


def rotate_quickly(matrix: Tensor, limit: int) -> Tensor:
    """On a CPU, a matmul would cost a small convolution more than its own work does."""
    group = group_for(limit, matrix.shape[1])
    if group and matrix.is_cpu and matrix.dtype == torch.float32 and _is_built():
        return rotate_groups(matrix, group)
    return rotate_by_matmul(matrix, limit)


def rescale_in_place(sums: Tensor, row_scales: Tensor, channel_scales: Tensor, bias: Tensor | None) -> Tensor:
    """`backends.base.rescale` to FP32, reusing the INT32 sums' memory."""
    sums = sums.contiguous()
    bias = torch.zeros_like(channel_scales) if bias is None else bias.float().contiguous()
    library.call("rescale_in_place", sums, *sums.shape, row_scales.contiguous(), channel_scales.contiguous(), bias)
    return sums.view(torch.float32)
