"""Trellis codes to INT8 on a GPU. The twin is `decode_in_torch`.

A thread takes 32 weights, which fill a whole number of 32-bit words, so every shift is a constant. A weight then
costs a shift, a multiplication, and a lookup in a table of a few cache lines.
"""

import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu.launch import launch
from dqc.kernels.gpu.trellis_search import search
from dqc.quant_methods import trellis_code
from dqc.quant_methods.trellis_code import MULTIPLIERS, decode_in_torch

__all__ = ["decode_into", "search"]

RUN = 32
RUNS_PER_PROGRAM, WARPS = 128, 4
_WINDOW_BITS, _WINDOWS = tl.constexpr(trellis_code.WINDOW_BITS), tl.constexpr(1 << trellis_code.WINDOW_BITS)
_RUNS_PER_RING = tl.constexpr(trellis_code.RING // RUN)


@triton.jit
def _four_values(words, first: tl.constexpr, table, multiplier, BITS: tl.constexpr):
    """The values of four weights from `first` on, as the bytes of one word."""
    packed = tl.zeros_like(words[0])
    for i in tl.static_range(first, first + 4):
        window = words[i * BITS // 32] >> (i * BITS % 32)
        if i * BITS % 32 + _WINDOW_BITS > 32:
            window |= words[i * BITS // 32 + 1] << (32 - i * BITS % 32)
        # The multiplier is at the top of the word, so bits beyond the window fall away by themselves.
        level = (window * multiplier) >> (28 - BITS)
        packed += tl.load(table + level).to(tl.uint32) << (8 * (i - first))
    return packed


@triton.jit
def decoded_runs(codes, scales, levels, row, run, runs, BITS: tl.constexpr, MULTIPLIER: tl.constexpr):
    """For each `run` of 32 weights in its `row` of `runs`: eight words of INT8 values, in three last axes of two."""
    own = codes.to(tl.pointer_type(tl.uint32)) + (row * runs + run) * BITS
    is_last = (run % _RUNS_PER_RING == _RUNS_PER_RING - 1) | (run == runs - 1)
    words = ()
    for word in tl.static_range(BITS):
        words += (tl.load(own + word),)
    words += (tl.load(own + tl.where(is_last, -(run % _RUNS_PER_RING), 1) * BITS),)
    is_plain = tl.load(scales + row) < 0
    table = levels.to(tl.pointer_type(tl.uint8)) + tl.where(is_plain, 16 << BITS, 0)
    multiplier = tl.where(is_plain, _WINDOWS // (1 << BITS), MULTIPLIER).to(tl.uint32) << (32 - _WINDOW_BITS)
    w = ()
    for word in tl.static_range(8):
        w += (_four_values(words, 4 * word, table, multiplier, BITS),)
    return tl.join(tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6])), tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7])))


@triton.jit
def _decode(
    out, codes, scales, levels, count, runs: tl.constexpr, BITS: tl.constexpr, MULTIPLIER: tl.constexpr,
    RUNS: tl.constexpr,
):  # fmt: skip
    # Runs past the end repeat the last, which saves every mask.
    place = tl.minimum(tl.program_id(0) * RUNS + tl.arange(0, RUNS), count - 1).to(tl.uint32)
    words = decoded_runs(
        codes, scales, levels, (place // runs).to(tl.int64), (place % runs).to(tl.int32), runs, BITS, MULTIPLIER
    )
    targets = out.to(tl.pointer_type(tl.uint32)) + place.to(tl.int64)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(targets, tl.reshape(words, (RUNS, 8)))


def covers(columns: int) -> bool:
    """The kernels read whole words."""
    return columns % RUN == 0


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, levels: Tensor, bits: int) -> None:
    rows, columns = out.shape
    if not covers(columns):
        out.copy_(decode_in_torch(codes, scales, levels, bits, columns))
        return
    count, operands = rows * columns // RUN, (codes.contiguous(), scales.contiguous(), levels)
    constants = {"runs": columns // RUN, "BITS": bits, "MULTIPLIER": MULTIPLIERS[bits], "RUNS": RUNS_PER_PROGRAM}
    launch(_decode, (triton.cdiv(count, RUNS_PER_PROGRAM),), out, *operands, count, **constants, num_warps=WARPS)
