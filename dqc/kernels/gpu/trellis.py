"""Trellis codes on a GPU. The twins are `decode_in_torch`, the reference backend, and `search_in_torch`.

To decode, a thread takes 32 weights, which fill a whole number of 32-bit words, so every shift is a constant. A weight
then costs a shift, a multiplication, and a lookup in a table of a few cache lines.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.launch import contiguous, launch
from dqc.kernels.gpu.tiling import Tiling, launch_matmul, tile_of_program
from dqc.kernels.operator import operator
from dqc.quant_methods import trellis, trellis_code
from dqc.quant_methods.trellis_code import MULTIPLIERS, TrellisCode, decode_in_torch

RUN = 32
RUNS_PER_PROGRAM, WARPS = 128, 4
_WINDOW_BITS, _WINDOWS = tl.constexpr(trellis_code.WINDOW_BITS), tl.constexpr(1 << trellis_code.WINDOW_BITS)
_RUNS_PER_RING = tl.constexpr(trellis_code.RING // RUN)

# With so few rows the weight's bytes are all that costs, so the matmul decodes it in registers.
FEW_ROWS = 16
# Runs of 32 weights that each channel decodes in one step.
RUNS_PER_STEP = 8
# One stage: the pipeliner would copy each table lookup through shared memory.
TILINGS = (Tiling(16, 16, 4, 1), Tiling(16, 32, 4, 1))

SEQUENCES = 2
# Sequences in one launch, which fill any card. Their choices take at most 134 MB.
BATCH = 4096
_TARGET_STEPS, _UNREACHABLE = tl.constexpr(trellis.TARGET_STEPS), tl.constexpr(trellis.UNREACHABLE)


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


@operator(lambda inputs, row_scales, codes, *rest: inputs.new_empty(inputs.shape[0], codes.shape[0], dtype=rest[-1]))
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
    """`inputs` are INT8 codes with `row_scales`, or else BF16 or FP16. `covers` must hold for the weight."""
    out = inputs.new_empty(inputs.shape[0], codes.shape[0], dtype=dtype)
    operands = inputs, None if row_scales is None else row_scales.expand(len(inputs), 1), codes, scales, levels, bias
    constants = {"BITS": bits, "MULTIPLIER": MULTIPLIERS[bits], "RUNS": RUNS_PER_STEP}
    launch_matmul(_trellis_matmul, TILINGS, out, inputs.shape[1], *contiguous(*operands), **constants)
    return out


@triton.jit(do_not_specialize=["count"])
def _search(
    windows, targets, seams, levels, choices, count, steps: tl.constexpr,
    BITS: tl.constexpr, MULTIPLIER: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """A program holds its sequences' edges in registers, and writes only each state's choice at each step."""
    SYMBOLS: tl.constexpr = 1 << BITS
    STATES: tl.constexpr = _WINDOWS // SYMBOLS
    slot = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)
    sequence = tl.minimum(slot, count - 1)
    states, newest = tl.arange(0, STATES)[None, :], tl.arange(0, SYMBOLS)[None, :, None]
    window = newest * STATES + states[:, None, :]  # [1, SYMBOLS, STATES]
    level = (window * MULTIPLIER) % _WINDOWS >> (_WINDOW_BITS - BITS - 4)
    values = tl.load(levels + level).to(tl.int32) * _TARGET_STEPS

    to_finish = tl.zeros((SEQUENCES, STATES), tl.int32)
    if seams is not None:
        state = tl.load(seams + sequence).to(tl.int32)
        to_finish = tl.where(states == state[:, None], 0, _UNREACHABLE)
    for back in range(steps):
        step = steps - 1 - back
        target = tl.load(targets + sequence * steps + step).to(tl.int32)
        distance = tl.minimum(tl.abs(values - target[:, None, None]), _UNREACHABLE >> BITS)
        rest = tl.broadcast_to(to_finish[:, :, None], (SEQUENCES, STATES, SYMBOLS))
        totals = (distance * distance >> (16 - 2 * BITS)) + tl.reshape(rest, (SEQUENCES, SYMBOLS, STATES))
        best = tl.min(totals * SYMBOLS + newest, axis=1)  # The low bits carry the symbol, and settle ties.
        tl.store(choices + (slot[:, None] * steps + step) * STATES + states, (best & (SYMBOLS - 1)).to(tl.uint8))
        to_finish = tl.minimum(best >> BITS, _UNREACHABLE)

    if seams is None:
        state = tl.min(to_finish * STATES + states, axis=1) & (STATES - 1)
    tl.debug_barrier()  # Other threads wrote the choices.
    for step in range(steps):
        chosen = tl.load(choices + (slot * steps + step) * STATES + state).to(tl.int32) * STATES + state
        tl.store(windows + sequence * steps + step, chosen.to(tl.int16))
        state = chosen >> BITS


def search(targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor:
    code, steps, windows = TrellisCode(bits), targets.shape[1], targets.new_empty(targets.shape)
    choices = targets.new_empty(min(len(targets) + SEQUENCES, BATCH), steps, code.states, dtype=torch.uint8)
    constants = {"steps": steps, "BITS": bits, "MULTIPLIER": code.multiplier, "SEQUENCES": SEQUENCES}
    for start in range(0, len(targets), BATCH):
        own, count = slice(start, start + BATCH), min(BATCH, len(targets) - start)
        operands = targets[own].contiguous(), None if seams is None else seams[own].contiguous(), levels, choices
        launch(_search, (triton.cdiv(count, SEQUENCES),), windows[own], *operands, count, **constants, num_warps=WARPS)
    return windows
