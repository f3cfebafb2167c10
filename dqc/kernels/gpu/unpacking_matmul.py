"""16-bit inputs × a weight of any format, unpacked in registers. The twin is `F.linear` with `dequantize()`.

It serves weight-only layers, and formats that the card cannot multiply. No dequantized weight is ever written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.launch import contiguous
from dqc.kernels.gpu.tiling import A100, Tiling, launch_matmul, tile_of_program
from dqc.kernels.operator import operator

DEPTH_STEP = 64
# With few rows the weight's bytes are all that costs, so narrow tiles spread them over every multiprocessor.
FEW_ROWS = 16
FEW_ROWS_TILINGS = (Tiling(16, 32, 2, 4), Tiling(16, 64, 4, 4))
# With many, tall tiles unpack each weight less often.
TILINGS = (Tiling(128, 128, 8, 3), Tiling(256, 128, 8, 3, needs=A100))
ELEMENT_NAMES = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.uint8: "e2m1"}


@triton.jit(do_not_specialize=["rows"])
def _unpacking_matmul(
    out, rows, channels, depth, inputs, codes, scales, bias, row_bytes, across,
    ELEMENT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    STEP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    m, n = tile_of_program(rows, channels, ROWS, CHANNELS)
    BYTES: tl.constexpr = STEP // 2 if ELEMENT == "e2m1" else STEP
    # The columns of one step that share a scale.
    RUN: tl.constexpr = BLOCK_COLUMNS if BLOCK_COLUMNS > 0 and BLOCK_COLUMNS < STEP else STEP
    channel = (n % channels)[:, None]
    own_scales = scales + (channel // BLOCK_ROWS * across if BLOCK_ROWS > 0 else channel * 0)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for step in range(tl.cdiv(depth, STEP)):
        k, byte = step * STEP + tl.arange(0, STEP)[None, :], step * BYTES + tl.arange(0, BYTES)[None, :]
        a = tl.load(inputs + (m % rows)[:, None] * depth + k, k < depth, 0.0)  # [ROWS, STEP]
        b = numbers.decode(
            tl.load(codes + channel * row_bytes + byte, byte < row_bytes, 0), ELEMENT
        )  # [CHANNELS, STEP]
        first = step * STEP + tl.arange(0, STEP // RUN)[None, :] * RUN
        block = first // BLOCK_COLUMNS if BLOCK_COLUMNS > 0 else first * 0
        scale = numbers.decode_scale(tl.load(own_scales + block, block < across, 0))
        b = tl.reshape(tl.reshape(b, (CHANNELS, STEP // RUN, RUN)) * scale[:, :, None], (CHANNELS, STEP))
        sums = tl.dot(a, numbers.narrow(b, a.dtype).T, sums)
    numbers.store_result(out, sums, bias, m, n, rows, channels)


def _empty(inputs: Tensor, codes: Tensor, *unused: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], codes.shape[0])


@operator(_empty)
def triton_unpacking_matmul(
    inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, block_rows: int, block_columns: int
) -> Tensor:
    """BF16 or FP16 [rows, in] × a quantized [out, in]. A block's width must be a power of two, or WHOLE."""
    out = _empty(inputs, codes)
    tilings = FEW_ROWS_TILINGS if len(inputs) <= FEW_ROWS else TILINGS
    arguments = *contiguous(inputs, codes.view(torch.uint8), scales, bias), codes.shape[1], scales.shape[1]
    layout = {"ELEMENT": ELEMENT_NAMES[codes.dtype], "BLOCK_ROWS": block_rows, "BLOCK_COLUMNS": block_columns}
    launch_matmul(_unpacking_matmul, tilings, out, inputs.shape[1], *arguments, **layout, STEP=DEPTH_STEP)
    return out
