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


def as_fp32(x: Tensor) -> Tensor:
    """In a small model, even a cast that does nothing shows in the time."""
    return x if x.dtype == torch.float32 else x.float()


def _empty(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    (rows, columns), device = x.shape, x.device
    codes = torch.empty(rows, columns, dtype=torch.int8, device=device)
    return codes, torch.empty(rows, 1, dtype=torch.float32, device=device)


@operator(_empty)
def quantize_int8_rows(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of `Scheme.quantize`, for a scheme that this file `covers`."""
    name, x = ("quantize_bf16_rows", x) if x.dtype == torch.bfloat16 else ("quantize_fp32_rows", as_fp32(x))
    (rows, columns), (codes, scales) = x.shape, _empty(x, rotation)
    library.call(name, x.contiguous(), rows, columns, group_for(rotation, columns), codes, scales)
    return codes, scales


@operator(lambda x, group: x.new_empty(x.shape))
def rotate_groups(x: Tensor, group: int) -> Tensor:
    result = torch.empty(*x.shape, dtype=x.dtype, device=x.device)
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
