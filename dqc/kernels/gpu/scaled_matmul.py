"""INT8 or FP8 codes × codes, with both scales and the bias in the epilogue. The twin is `backends.base.rescale`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import launch, numbers, tiling
from dqc.kernels.gpu.tiling import A100, LARGE_CARD, Tiling, tile_of_program
from dqc.kernels.operator import operator

DEPTH_STEP = 128
TILINGS = (
    Tiling(64, 64, 4, 4),
    Tiling(128, 128, 8, 3),
    Tiling(128, 256, 8, 3, needs=A100),
    Tiling(256, 128, 8, 4, needs=LARGE_CARD),
)


@triton.jit(do_not_specialize=["rows"])
def _scaled_matmul(
    out, rows, channels, depth, inputs, weight, row_scales, channel_scales, bias,
    ROW_STRIDE: tl.constexpr, CHANNEL_STRIDE: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    m, n = tile_of_program(rows, channels, ROWS, CHANNELS)
    k = tl.arange(0, STEP)
    # Rows past the edge wrap around, and are dropped at the store.
    left = inputs + (m % rows)[:, None] * depth + k[None, :]  # [ROWS, STEP]
    right = weight + (n % channels)[None, :] * depth + k[:, None]  # [STEP, CHANNELS]
    is_int: tl.constexpr = inputs.dtype.element_ty == tl.int8
    sums = tl.zeros((ROWS, CHANNELS), tl.int32 if is_int else tl.float32)
    for start in range(0, depth, STEP):
        a = tl.load(left + start, k[None, :] < depth - start, 0.0)
        b = tl.load(right + start, k[:, None] < depth - start, 0.0)
        sums = numbers.dot(a, b, sums)
    scaled = sums.to(tl.float32) * tl.load(channel_scales + n % channels * CHANNEL_STRIDE)[None, :]
    scaled *= tl.load(row_scales + m % rows * ROW_STRIDE)[:, None]
    numbers.store_result(out, scaled, bias, m, n, rows, channels)


def empty_product(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0], dtype=dtype)


@operator(empty_product)
def triton_scaled_matmul(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[rows, in] × [out, in]. Each side's scales are [its rows, 1], or [1, 1]."""
    # FP8 holds each step's sums beside the totals, and the large tiles' registers cannot hold both.
    tilings = TILINGS if inputs.dtype == torch.int8 else TILINGS[:2]
    return launch_scaled(_scaled_matmul, tilings, inputs, row_scales, weight, channel_scales, bias, dtype)


def launch_scaled(
    kernel: Any, tilings: tuple[Tiling, ...],
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    (rows, depth), channels, device = inputs.shape, weight.shape[0], inputs.device
    out = torch.empty(rows, channels, dtype=dtype, device=device)
    inputs, weight, bias = inputs.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    row_scales, channel_scales = row_scales.contiguous(), channel_scales.contiguous()
    # At a stride of 0, one scale serves every row.
    strides = int(row_scales.numel() == rows), int(channel_scales.numel() > 1)
    addresses = inputs.data_ptr() | weight.data_ptr() | row_scales.data_ptr() | channel_scales.data_ptr()
    operands = inputs, weight, row_scales, channel_scales, bias
    # Nearly always every tensor is aligned, and then few things tell calls apart.
    is_aligned = not (addresses if bias is None else addresses | bias.data_ptr()) & 15
    kinds = (inputs.dtype, bias is None or bias.dtype) if is_aligned else tuple(launch.kinds_of(*operands))

    def prepare(*arguments: Any) -> launch.Call:
        constants = {"ROW_STRIDE": strides[0], "CHANNEL_STRIDE": strides[1], "STEP": DEPTH_STEP}
        return tiling.fastest(kernel, tilings, constants, *arguments)

    launch.run(
        (kernel.fn, rows, channels, depth, dtype, strides, kinds), prepare, out, rows, channels, depth, *operands
    )
    return out
