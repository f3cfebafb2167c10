"""FP8 × FP8 with an FP32 scale for each 128 columns, as DeepSeek-V3 has. The twin multiplies both sides dequantized."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.scaled_matmul import empty_product
from dqc.kernels.gpu.tiling import Tiling, launch_matmul, tile_of_program
from dqc.kernels.operator import operator

BLOCK = 128
# A tile's channels lie within one block of the weight. Each step's sums take as many registers again as the totals.
TILINGS = (Tiling(64, 128, 4, 3), Tiling(128, 128, 8, 3))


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
    """[rows, in] in blocks of 1×128, times [out, in] in blocks of 128×128."""
    operands = inputs, input_scales, weight, weight_scales, bias
    out = empty_product(*operands, dtype)
    contiguous = (None if tensor is None else tensor.contiguous() for tensor in operands)
    launch_matmul(_block_matmul, TILINGS, out, inputs.shape[1], *contiguous, BLOCK=BLOCK)
    return out
