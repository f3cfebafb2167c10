"""Codes × codes on tensor cores, with both sides' scales and the bias. The twin multiplies both sides dequantized."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import launch, numbers, tiling
from dqc.kernels.gpu.launch import contiguous
from dqc.kernels.gpu.tiling import A100, LARGE_CARD, Tiling, corner_of_tile, launch_matmul, tile_of_program
from dqc.kernels.operator import operator

DEPTH_STEP = 128
TILINGS = (
    Tiling(64, 64, 4, 4),
    Tiling(128, 128, 8, 3),
    Tiling(128, 256, 8, 3, needs=A100),
    Tiling(256, 128, 8, 4, needs=LARGE_CARD),
)

# TMA needs every row to start on a multiple of this many bytes.
ALIGNMENT = 16
# Two programs on one multiprocessor take turns on its tensor cores. One alone has room for a larger tile.
PERSISTENT_TILINGS = (
    Tiling(64, 128, 4, 4, needs=LARGE_CARD, residents=2),
    Tiling(128, 128, 4, 3, needs=LARGE_CARD, residents=2),
    Tiling(256, 128, 8, 4, needs=LARGE_CARD, residents=1),
    Tiling(128, 256, 8, 4, needs=LARGE_CARD, residents=1),
)

BLOCK = 128
# A tile's channels lie within one block of the weight. Each step's sums take as many registers again as the totals.
BLOCK_TILINGS = (Tiling(64, 128, 4, 3), Tiling(128, 128, 8, 3))

# sm100's block-scaled instruction takes 128 rows.
MX_TILINGS = (Tiling(128, 128, 4, 3), Tiling(128, 256, 8, 3, needs=LARGE_CARD))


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
    """[rows, in] × [out, in]. Each side's scales are [its rows, 1], or [1, 1]. The twin is `backends.base.rescale`."""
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
    """As `triton_scaled_matmul`, for sm90. Feature counts must be multiples of ALIGNMENT, and `dtype` 16 bits wide.

    A program stays on its multiprocessor and takes tile after tile, so the next tile's loads run behind this one's
    epilogue. FP8 sums stay in the tensor cores throughout (fast accumulation), so no step waits for the one before.
    """
    return launch_through_tma(
        _persistent_matmul, PERSISTENT_TILINGS, inputs, row_scales, weight, channel_scales, bias, dtype
    )


def launch_through_tma(
    kernel: Any, tilings: tuple[Tiling, ...], inputs: Tensor, row_scales: Tensor, weight: Tensor, *others: Any
) -> Tensor:
    if (inputs.data_ptr() | weight.data_ptr()) % ALIGNMENT:  # Such as a weight that is a view into a larger buffer.
        return triton_scaled_matmul(inputs, row_scales, weight, *others)
    return launch_scaled(kernel, tilings, inputs, row_scales, weight, *others)


@triton.jit(do_not_specialize=["rows"])
def _block_matmul(
    out, rows, channels, depth, inputs, input_scales, weight, weight_scales, bias,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    m, n = tile_of_program(rows, channels, ROWS, CHANNELS)
    k, steps = tl.arange(0, BLOCK), tl.cdiv(depth, BLOCK)
    # Rows past the edge wrap around, and are dropped at the store.
    left = inputs + (m % rows)[:, None] * depth + k[None, :]  # [ROWS, BLOCK]
    right = weight + (n % channels)[None, :] * depth + k[:, None]  # [BLOCK, CHANNELS]
    left_scales, right_scales = input_scales + m % rows * steps, weight_scales + tl.min(n) // BLOCK * steps
    totals = tl.zeros((ROWS, CHANNELS), tl.float32)
    for step in range(steps):
        a = tl.load(left + step * BLOCK, k[None, :] < depth - step * BLOCK, 0.0)
        b = tl.load(right + step * BLOCK, k[:, None] < depth - step * BLOCK, 0.0)
        totals += numbers.dot(a, b) * (tl.load(left_scales + step) * tl.load(right_scales + step))[:, None]
    numbers.store_result(out, totals, bias, m, n, rows, channels)


@operator(empty_product)
def triton_block_matmul(
    inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """FP8 with FP32 scales, as DeepSeek-V3 has: [rows, in] in blocks of 1×128, times [out, in] in 128×128."""
    operands = contiguous(inputs, input_scales, weight, weight_scales, bias)
    out = empty_product(inputs, input_scales, weight, weight_scales, bias, dtype)
    launch_matmul(_block_matmul, BLOCK_TILINGS, out, inputs.shape[1], *operands, BLOCK=BLOCK)
    return out


@triton.jit
def _load_step(codes, scales, index, step, depth, row_bytes, ELEMENT: tl.constexpr, STEP: tl.constexpr):
    """STEP columns of codes, with their scales. Past the end, zeros with a scale of 1."""
    BYTES: tl.constexpr = STEP // 2 if ELEMENT == "e2m1" else STEP
    byte = step * BYTES + tl.arange(0, BYTES)
    block, across = step * (STEP // 32) + tl.arange(0, STEP // 32), depth // 32
    return (
        tl.load(codes + index[:, None] * row_bytes + byte[None, :], byte[None, :] < row_bytes, 0.0),
        tl.load(scales + index[:, None] * across + block[None, :], block[None, :] < across, 127),
    )


@triton.jit(do_not_specialize=["rows"])
def _mx_matmul(
    out, rows, channels, depth, inputs, input_scales, weight, weight_scales, bias,
    input_bytes, weight_bytes,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    m, n = tile_of_program(rows, channels, ROWS, CHANNELS)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for step in range(tl.cdiv(depth, STEP)):
        a, a_scales = _load_step(inputs, input_scales, m % rows, step, depth, input_bytes, LEFT, STEP)
        b, b_scales = _load_step(weight, weight_scales, n % channels, step, depth, weight_bytes, RIGHT, STEP)
        sums = tl.dot_scaled(a, a_scales, LEFT, b.T, b_scales, RIGHT, sums)
    numbers.store_result(out, sums, bias, m, n, rows, channels)


@operator(empty_product)
def triton_mx_matmul(
    inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[rows, in] × [out, in], each E4M3 or packed E2M1, with an E8M0 scale for each 32 columns. For sm100 and later."""
    operands = contiguous(inputs, input_scales, weight, weight_scales, bias)
    out = empty_product(inputs, input_scales, weight, weight_scales, bias, dtype)
    left, right = ("e2m1" if codes.dtype == torch.uint8 else "e4m3" for codes in (inputs, weight))
    depth, widths = 32 * weight_scales.shape[1], (inputs.shape[1], weight.shape[1])
    launch_matmul(_mx_matmul, MX_TILINGS, out, depth, *operands, *widths, LEFT=left, RIGHT=right, STEP=DEPTH_STEP)
    return out
