"""The Viterbi search on a GPU. The twin is `search_in_torch`, which explains it.

A program holds the edges of its sequences' trellises in registers, and writes only each state's choice at each step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu.launch import launch
from dqc.quant_methods import trellis_code, viterbi
from dqc.quant_methods.trellis_code import TrellisCode

SEQUENCES, WARPS = 2, 4
# Sequences in one launch, which fill any card. Their choices take at most 134 MB.
BATCH = 4096
_WINDOW_BITS, _WINDOWS = tl.constexpr(trellis_code.WINDOW_BITS), tl.constexpr(1 << trellis_code.WINDOW_BITS)
_TARGET_STEPS, _UNREACHABLE = tl.constexpr(viterbi.TARGET_STEPS), tl.constexpr(viterbi.UNREACHABLE)


@triton.jit(do_not_specialize=["count"])
def _search(
    windows, targets, seams, levels, choices, count, steps: tl.constexpr,
    BITS: tl.constexpr, MULTIPLIER: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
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
