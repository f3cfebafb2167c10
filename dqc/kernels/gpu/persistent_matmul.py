"""scaled_matmul.py's product for sm90, as a persistent kernel that loads and stores through TMA.

A program stays on its multiprocessor and takes tile after tile, so the next tile's loads run behind this one's
epilogue. FP8 sums stay in the tensor cores throughout (fast accumulation), so no step waits for the one before.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.scaled_matmul import empty_product, launch_scaled, triton_scaled_matmul
from dqc.kernels.gpu.tiling import LARGE_CARD, Tiling, corner_of_tile
from dqc.kernels.operator import operator

# TMA needs every row to start on a multiple of this many bytes.
ALIGNMENT = 16
# Two programs on one multiprocessor take turns on its tensor cores. One alone has room for a larger tile.
TILINGS = (
    Tiling(64, 128, 4, 4, needs=LARGE_CARD, residents=2),
    Tiling(128, 128, 4, 3, needs=LARGE_CARD, residents=2),
    Tiling(256, 128, 8, 4, needs=LARGE_CARD, residents=1),
    Tiling(128, 256, 8, 4, needs=LARGE_CARD, residents=1),
)


@triton.jit
def _store_half(results, sums, scales, channel_scales, bias, row, channel, channels, CHANNEL_STRIDE: tl.constexpr):
    n = tl.minimum(channel + tl.arange(0, sums.shape[1]), channels - 1)
    values = sums.to(tl.float32) * tl.load(channel_scales + n * CHANNEL_STRIDE)[None, :] * scales[:, None]
    if bias is not None:
        values += tl.load(bias + n).to(tl.float32)[None, :]
    results.store([row, channel], numbers.narrow(values, results.dtype))


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    out, rows, channels, depth, inputs, weight, row_scales, channel_scales, bias,
    ROW_STRIDE: tl.constexpr, CHANNEL_STRIDE: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    # Past the edges, TMA reads zeros and writes nothing.
    left = tl.make_tensor_descriptor(inputs, [rows, depth], [depth, 1], [ROWS, STEP])
    right = tl.make_tensor_descriptor(weight, [channels, depth], [depth, 1], [CHANNELS, STEP])
    results = tl.make_tensor_descriptor(out, [rows, channels], [channels, 1], [ROWS, CHANNELS // 2])
    is_int: tl.constexpr = inputs.dtype.element_ty == tl.int8
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(channels, CHANNELS)
    # The epilogue counts tiles for itself. Sharing the loads' counter would keep them from running ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, channel = corner_of_tile(tile, rows, channels, ROWS, CHANNELS)
        sums = tl.zeros((ROWS, CHANNELS), tl.int32 if is_int else tl.float32)
        for step in range(tl.cdiv(depth, STEP)):
            a, b = left.load([row, step * STEP]), right.load([channel, step * STEP])
            sums = tl.dot(a, b.T, sums, out_dtype=sums.dtype)
        finished += tl.num_programs(0)
        row, channel = corner_of_tile(finished, rows, channels, ROWS, CHANNELS)
        scales = tl.load(row_scales + tl.minimum(row + tl.arange(0, ROWS), rows - 1) * ROW_STRIDE)
        # In halves, which leaves shared memory for one more stage of loads.
        first, second = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, CHANNELS // 2)), (0, 2, 1)))
        _store_half(results, first, scales, channel_scales, bias, row, channel, channels, CHANNEL_STRIDE)
        channel += CHANNELS // 2
        _store_half(results, second, scales, channel_scales, bias, row, channel, channels, CHANNEL_STRIDE)


@operator(empty_product)
def triton_persistent_matmul(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """As `triton_scaled_matmul`. Both feature counts must be multiples of ALIGNMENT, and `dtype` 16 bits wide."""
    return launch_through_tma(_persistent_matmul, TILINGS, inputs, row_scales, weight, channel_scales, bias, dtype)


def launch_through_tma(
    kernel: Any, tilings: tuple[Tiling, ...], inputs: Tensor, row_scales: Tensor, weight: Tensor, *others: Any
) -> Tensor:
    if (inputs.data_ptr() | weight.data_ptr()) % ALIGNMENT:  # Such as a weight that is a view into a larger buffer.
        return triton_scaled_matmul(inputs, row_scales, weight, *others)
    return launch_scaled(kernel, tilings, inputs, row_scales, weight, *others)
