"""A few rows × a trellis-coded weight, decoded in registers. The twin is the reference backend.

With few rows the weight's bytes are all that costs, so writing its INT8 values out would multiply the time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.tiling import Tiling, launch_matmul, tile_of_program
from dqc.kernels.gpu.trellis import decoded_runs
from dqc.kernels.operator import operator
from dqc.quant_methods.trellis_code import MULTIPLIERS

FEW_ROWS = 16
# Runs of 32 weights that each channel decodes in one step.
RUNS_PER_STEP = 8
# One stage: the pipeliner would copy each table lookup through shared memory.
TILINGS = (Tiling(16, 16, 4, 1), Tiling(16, 32, 4, 1))


@triton.jit(do_not_specialize=["rows"])
def _trellis_matmul(
    out, rows, channels, depth, inputs, row_scales, codes, scales, levels, bias,
    BITS: tl.constexpr, MULTIPLIER: tl.constexpr, RUNS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    m, n = tile_of_program(rows, channels, ROWS, CHANNELS)
    channel, runs = tl.minimum(n, channels - 1), depth // 32
    sums = tl.zeros((CHANNELS, ROWS), tl.float32 if row_scales is None else tl.int32)
    for first in range(0, runs, RUNS):
        # Runs past the end repeat the last, and meet zeros.
        run = tl.minimum(first + tl.arange(0, RUNS), runs - 1)
        words = decoded_runs(codes, scales, levels, channel[:, None], run[None, :], runs, BITS, MULTIPLIER)
        words = tl.reshape(words, (CHANNELS, 8 * RUNS))
        even, odd = (
            tl.join(words.to(tl.int8), (words >> 16).to(tl.int8)),
            tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)),
        )
        weight = tl.reshape(tl.join(even, odd), (CHANNELS, 32 * RUNS))
        k = 32 * first + tl.arange(0, 32 * RUNS)[:, None]
        x = tl.load(inputs + m[None, :] * depth + k, (m[None, :] < rows) & (k < depth), 0)
        # INT8 values are exact in BF16 and in FP16.
        sums = tl.dot(weight.to(x.dtype), x, sums, out_dtype=sums.dtype)
    result = sums.to(tl.float32).T * tl.load(scales + channel)[None, :]
    if row_scales is not None:
        result *= tl.load(row_scales + m, m < rows, 0)[:, None]
    numbers.store_result(out, result, bias, m, n, rows, channels)


def _empty(inputs: Tensor, row_scales: Tensor | None, codes: Tensor, *others: Any) -> Tensor:
    *_, dtype = others
    return inputs.new_empty(inputs.shape[0], codes.shape[0], dtype=dtype)


@operator(_empty)
def triton_trellis_matmul(
    inputs: Tensor,
    row_scales: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    levels: Tensor,
    bias: Tensor | None,
    bits: int,
    dtype: torch.dtype,
) -> Tensor:
    """`inputs` are INT8 codes with `row_scales`, or else BF16 or FP16. `trellis.covers` must hold for the weight."""
    out = _empty(inputs, row_scales, codes, dtype)
    operands = inputs, None if row_scales is None else row_scales.expand(len(inputs), 1), codes, scales, levels, bias
    dense = (None if tensor is None else tensor.contiguous() for tensor in operands)
    constants = {"BITS": bits, "MULTIPLIER": MULTIPLIERS[bits], "RUNS": RUNS_PER_STEP}
    launch_matmul(_trellis_matmul, TILINGS, out, inputs.shape[1], *dense, **constants)
    return out
