"""INT8 or FP8 codes × codes, with both scales and the bias in the epilogue. The twin is `backends.base.rescale`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.tiling import A100, LARGE_CARD, Tiling, launch_matmul, tile_of_program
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
        # Hopper's FP8 sums keep about 14 bits, so each step's is moved to FP32.
        sums = tl.dot(a, b, sums, max_num_imprecise_acc=0 if is_int else STEP, out_dtype=sums.dtype)
    scaled = sums.to(tl.float32) * tl.load(channel_scales + n % channels)[None, :]
    numbers.store_result(out, scaled * tl.load(row_scales + m % rows)[:, None], bias, m, n, rows, channels)


def _empty(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0], dtype=dtype)


@operator(_empty)
def triton_scaled_matmul(
    inputs: Tensor, row_scales: Tensor, weight: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[rows, in] × [out, in]. Each side's scales are [its rows, 1], or [1, 1]."""
    out = _empty(inputs, row_scales, weight, channel_scales, bias, dtype)
    operands = inputs, weight, row_scales.expand(len(inputs), 1), channel_scales.expand(len(weight), 1), bias
    dense = (None if tensor is None else tensor.contiguous() for tensor in operands)
    launch_matmul(_scaled_matmul, TILINGS, out, inputs.shape[1], *dense, STEP=DEPTH_STEP)
    return out
