"""Launchers for matmul.cpp. Their twin is a matmul with `Quantized.dequantize()`."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from dqc.kernels.cpu import library
from dqc.kernels.operator import operator

# The formats that the kernel decodes, in the order of its enum.
KNOWN_ELEMENTS = ("int8", "e4m3", "e2m1")
# Scales are looked up once for each this many columns.
BLOCK_MULTIPLE = 16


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
    """`cpu_int8_matmul` and `int8_rows.rescale_in_place` in one call. It is for eager mode."""
    (rows, columns), channels = inputs.shape, codes.shape[0]
    if bias is None or bias.dtype != torch.float32:
        bias = torch.zeros_like(channel_scales) if bias is None else bias.float()
    operands = inputs, row_scales, codes.contiguous(), channel_scales.contiguous(), bias.contiguous()
    result = torch.empty(rows, channels, dtype=torch.float32, device=inputs.device)
    library.call("int8_linear", *operands, rows, channels, columns, result)
    return result
