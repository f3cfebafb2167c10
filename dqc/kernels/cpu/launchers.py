"""Launchers for the C++ kernels.

Their twins are `Scheme.quantize`, a matmul with dequantized weights, `search_in_torch` and `decode_in_torch`. Under the
compiler the quantizer's twin fuses with its neighbours, unless it rotates.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from dqc.kernels.cpu import library
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Scheme
from dqc.quant_methods.rotation import group_for, rotate_by_matmul
from dqc.quant_methods.trellis_code import CURVE, MULTIPLIERS

# The formats that the kernel decodes, in the order of its enum.
KNOWN_ELEMENTS = ("int8", "e4m3", "e2m1")
# Scales are looked up once for each this many columns.
BLOCK_MULTIPLE = 16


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
    """The codes and scales of `Scheme.quantize`, for a scheme that it `covers`."""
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


class _Weight(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "scales")),
        *((name, ctypes.c_int64) for name in ("element", "e8m0", "rows", "columns", "block_rows", "block_columns")),
    )


def _float_result(inputs: Tensor, codes: Tensor, *unused: object) -> Tensor:
    return torch.empty(inputs.shape[0], codes.shape[0], dtype=inputs.dtype, device=inputs.device)


def _int_result(inputs: Tensor, codes: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape[0], codes.shape[0], dtype=torch.int32)


@operator(_float_result)
def cpu_float_matmul(
    inputs: Tensor, codes: Tensor, element: str, scales: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    """FP32 [rows, in] × a quantized [out, in] -> FP32 [rows, out]. The scales are `Quantized.single_scales`."""
    inputs, codes, scales = inputs.contiguous(), codes.contiguous(), scales.contiguous()
    formats = KNOWN_ELEMENTS.index(element), scales.dtype != torch.float32
    sizes = codes.shape[0], inputs.shape[1], block_rows, block_columns
    result = _float_result(inputs, codes)
    weight = _Weight(library.address(codes), library.address(scales), *formats, *sizes)
    library.call("float_matmul", inputs, inputs.shape[0], weight, result)
    return result


@operator(_int_result)
def cpu_int8_matmul(inputs: Tensor, codes: Tensor) -> Tensor:
    """INT8 [rows, in] × INT8 [out, in] -> exact INT32 [rows, out], with or without VNNI."""
    inputs, codes = inputs.contiguous(), codes.contiguous()
    result = _int_result(inputs, codes)
    library.call("int8_matmul", inputs, len(inputs), _Weight(library.address(codes), None, 0, 0, *codes.shape), result)
    return result


def cpu_int8_linear(
    inputs: Tensor, row_scales: Tensor, codes: Tensor, channel_scales: Tensor, bias: Tensor | None
) -> Tensor:
    """`cpu_int8_matmul` and `rescale_in_place` in one call. It is for eager mode."""
    (rows, columns), channels = inputs.shape, codes.shape[0]
    if bias is None or bias.dtype != torch.float32:
        bias = torch.zeros_like(channel_scales) if bias is None else bias.float()
    operands = inputs, row_scales, codes.contiguous(), channel_scales.contiguous(), bias.contiguous()
    result = torch.empty(rows, channels, dtype=torch.float32, device=inputs.device)
    library.call("int8_linear", *operands, rows, channels, columns, result)
    return result


class _Code(ctypes.Structure):
    _fields_ = (
        ("levels", ctypes.c_void_p),
        ("bits", ctypes.c_int64),
        ("multiplier", ctypes.c_int64),
        ("curve", ctypes.c_int64 * len(CURVE)),
    )


def search(targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor:
    code, windows = _Code(levels.data_ptr(), bits, MULTIPLIERS[bits], CURVE), targets.new_empty(targets.shape)
    seams = None if seams is None else seams.contiguous()
    library.call("trellis_search", code, targets.contiguous(), seams, *targets.shape, windows, part="trellis")
    return windows


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, levels: Tensor, bits: int) -> None:
    code = _Code(levels.data_ptr(), bits, MULTIPLIERS[bits], CURVE)
    library.call("trellis_decode", code, codes.contiguous(), scales.contiguous(), *out.shape, out, part="trellis")
