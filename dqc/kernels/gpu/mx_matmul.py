"""MX codes × MX codes on block-scaled tensor cores, sm100 and later. The twin multiplies both sides dequantized."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.tiling import LARGE_CARD, Tiling, launch_matmul, tile_of_program
from dqc.kernels.operator import operator

DEPTH_STEP = 128
# sm100's block-scaled instruction takes 128 rows.
TILINGS = (Tiling(128, 128, 4, 3), Tiling(128, 256, 8, 3, needs=LARGE_CARD))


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


def _empty(
    inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[0], dtype=dtype)


@operator(_empty)
def triton_mx_matmul(
    inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """[rows, in] × [out, in], each E4M3 or packed E2M1, with an E8M0 scale for each 32 columns."""
    out = _empty(inputs, input_scales, weight, weight_scales, bias, dtype)
    operands = inputs, input_scales, weight, weight_scales, bias
    dense = (None if tensor is None else tensor.contiguous() for tensor in operands)
    left, right = ("e2m1" if codes.dtype == torch.uint8 else "e4m3" for codes in (inputs, weight))
    depth, widths = 32 * weight_scales.shape[1], (inputs.shape[1], weight.shape[1])
    launch_matmul(_mx_matmul, TILINGS, out, depth, *dense, *widths, LEFT=left, RIGHT=right, STEP=DEPTH_STEP)
    return out
