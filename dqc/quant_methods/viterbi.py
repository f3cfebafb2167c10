"""The Viterbi search for the bits whose trellis-coded values lie closest to a row.

Costs are integers, and ties go to the lowest symbol, so every device and any number of threads find the same bits.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.quant_methods.trellis_code import RING, WINDOW_BITS, TrellisCode

# Targets are given in this many steps to each step of INT8.
TARGET_STEPS = 16
# A path's cost saturates here, so that it fits a CPU's 16-bit lanes. An ordinary ring's is about a fiftieth of it.
UNREACHABLE = 0xFFFF
# Values on each side of a ring's seam that decide its state. Half as many lose 0.1 dB, and more gain next to nothing.
SEAM_REACH = 16
# Sequences that plain torch searches at once: on a CPU their edges then stay in cache.
CPU_BATCH, ACCELERATOR_BATCH = 128, 2048


def closest_windows(code: TrellisCode, targets: Tensor) -> Tensor:
    """INT16 [rows, columns], within ±127 × TARGET_STEPS -> the window of each. Its low bits are the symbol."""
    whole = targets.shape[1] // RING * RING
    rings = targets[:, :whole].reshape(-1, RING), targets[:, whole:]
    return torch.cat([_around_rings(code, own).view(len(targets), -1) for own in rings if own.numel()], dim=1)


def _around_rings(code: TrellisCode, targets: Tensor) -> Tensor:
    """A tail-biting path must end in the state where it began. A short search across the seam chooses that state."""
    levels = code.levels(targets.device)
    across = torch.arange(-SEAM_REACH, SEAM_REACH, device=targets.device) % targets.shape[1]
    seams = trellis_search(targets.index_select(1, across), None, levels, code.bits)[:, SEAM_REACH] % code.states
    return trellis_search(targets, seams, levels, code.bits)


def search_in_torch(targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor:
    """The windows of the cheapest path for each row of `targets`. It begins and ends in its seam, if one is given."""
    size, windows = CPU_BATCH if targets.is_cpu else ACCELERATOR_BATCH, targets.new_empty(targets.shape)
    for start in range(0, len(targets), size):
        own = slice(start, start + size)
        ends = None if seams is None else seams[own].long()[None]
        windows[own] = _search(TrellisCode(bits), targets[own].T.int().contiguous(), ends, levels[0]).T
    return windows


# An operator, so that backends/trellis_kernels.py can give it a faster kernel for each device.
trellis_search = torch.library.custom_op("dqc::trellis_search", search_in_torch, mutates_args=())
trellis_search.register_fake(lambda targets, seams, levels, bits: targets.new_empty(targets.shape))


def _search(code: TrellisCode, targets: Tensor, seams: Tensor | None, levels: Tensor) -> Tensor:
    """[steps, sequences] in and out. A window is an edge from the state in its low bits to that in its high bits."""
    (steps, count), bits, device = targets.shape, code.bits, targets.device
    values = levels.int()[:, None] * TARGET_STEPS
    level_of = code.level_of(torch.arange(1 << WINDOW_BITS, device=device), code.multiplier)

    def cost(differences: Tensor) -> Tensor:
        """The square, in units that make it about 8 at every width."""
        return differences.abs_().clamp_max_(UNREACHABLE >> bits).square_() >> (16 - 2 * bits)

    to_finish = targets.new_zeros(steps + 1, code.states, count)
    if seams is not None:
        to_finish[steps].fill_(UNREACHABLE).scatter_(0, seams, 0)
    for step in reversed(range(steps)):
        edges = cost(values - targets[step]).index_select(0, level_of)
        edges.view(code.states, -1, count).add_(to_finish[step + 1, :, None])
        to_finish[step] = edges.view(-1, code.states, count).amin(0).clamp_max_(UNREACHABLE)

    state = to_finish[0].argmin(0, keepdim=True) if seams is None else seams
    newest, path = torch.arange(1 << bits, device=device)[:, None] * code.states, []
    for step in range(steps):
        windows = newest + state
        totals = cost(values[level_of[windows], 0] - targets[step]) + to_finish[step + 1].gather(0, windows >> bits)
        path.append(windows.gather(0, totals.argmin(0, keepdim=True)))
        state = path[-1] >> bits
    return torch.cat(path)
