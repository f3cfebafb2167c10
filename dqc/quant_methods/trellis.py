"""Trellis-coded quantization of a matrix: each row gets the scale and the bits that leave the least error.

The code is made for normally distributed values, which weights are after the Hadamard rotation. A row that is not
tries other scales too, and every row is plainly rounded instead if that comes closer.

All sums and costs are integers, and ties go to the lowest symbol, so every device and count of threads agree.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.quant_methods import int8
from dqc.quant_methods.scales import fp32_scale_range
from dqc.quant_methods.trellis_code import RING, WINDOW_BITS, TrellisCode

# A row is first brought to integers up to this, which keeps FP32's precision and lets INT32 hold their products.
PEAK = 1 << 23
# Bits -> the mean magnitude, in INT8 steps, at which normal values are coded best.
BEST_MEAN = {3: 28.7, 4: 27.1, 5: 26.3, 6: 24.7}
# Normal values are left with about 1.3 × 4^-bits of their energy as error. A row tries other scales if it has this
# much, plus what chance explains: the second number over the root of its length.
UNUSUAL_ERROR, CHANCE = 1.45, 3
# Those lie these shares of the way to the scale at which nothing is clipped.
TOWARDS_UNCLIPPED = (0.3, 0.6, 1.0)

# Targets are given in this many steps to each step of INT8.
TARGET_STEPS = 16
# A path's cost saturates here, so that it fits a CPU's 16-bit lanes. An ordinary ring's is about a fiftieth of it.
UNREACHABLE = 0xFFFF
# Values on each side of a ring's seam that decide its state. Half as many lose 0.1 dB, and more gain next to nothing.
SEAM_REACH = 16
# Sequences that plain torch searches at once: on a CPU their edges then stay in cache.
CPU_BATCH, ACCELERATOR_BATCH = 128, 2048


def quantize_rows(code: TrellisCode, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The packed codes, and an FP32 scale for each row. A NaN or Inf in a row poisons its scale."""
    peaks = matrix.abs().amax(1, keepdim=True)
    rows = _Rows(code, (matrix / peaks).nan_to_num_(0).mul_(PEAK).round_())
    best = rows.trellis_coded(0)
    largest, energy = (1 << (code.bits - 1)) - 1, rows.energy()
    best.improve(rows.plainly_rounded(largest))
    usual_error = (UNUSUAL_ERROR + CHANCE / math.sqrt(matrix.shape[1])) / 4**code.bits
    clipped = best.captured < energy * (1 - usual_error)
    # An outlier becomes a rotation group of nearly equal magnitudes, which should all round to the same integer.
    plain_peaks = 1, 2, largest - 2, largest - 1, largest + 0.4, largest + 1, largest + 2
    far_from_normal = best.scales.signbit() | (best.captured < energy * (1 - 2 * usual_error))
    for is_retried, attempt, choices in (
        (clipped, _Rows.trellis_coded, TOWARDS_UNCLIPPED),
        (far_from_normal, _Rows.plainly_rounded, plain_peaks),
    ):
        if len(places := is_retried.nonzero()[:, 0]):
            some = _Rows(code, rows.values[places.to(matrix.device)])
            for choice in choices:
                best.improve(attempt(some, choice), places)
    sizes = (best.scales.abs()[:, None] / PEAK).float().to(matrix.device).mul_(peaks)
    sizes = sizes.clamp_(*fp32_scale_range(int8.LARGEST)).add_(peaks * 0)
    return best.codes, sizes.copysign_(best.scales[:, None].float().to(matrix.device))


def encode_with_scales(code: TrellisCode, matrix: Tensor, scales: Tensor) -> Tensor:
    """The packed codes for rows whose scales, and with them their kinds, are settled already."""
    steps = matrix / scales
    return code.pack(torch.where(scales < 0, _plain_symbols(code, steps), _trellis_symbols(code, steps * TARGET_STEPS)))


def _trellis_symbols(code: TrellisCode, targets: Tensor) -> Tensor:
    """It overwrites `targets`."""
    largest = int8.LARGEST * TARGET_STEPS
    return closest_windows(code, targets.round_().clamp_(-largest, largest).short())


def _plain_symbols(code: TrellisCode, steps: Tensor) -> Tensor:
    half = 1 << (code.bits - 1)
    return steps.round().clamp_(-half, half - 1).to(torch.int8)


@dataclass(frozen=True)
class _Attempt:
    """One way to code some rows. The figures for each row are FP64 on the CPU, since not every device has FP64."""

    codes: Tensor
    # The least-squares scales, and the part of each row's energy that the codes then stand for.
    scales: Tensor
    captured: Tensor

    def improve(self, other: _Attempt, places: Tensor | None = None) -> None:
        """`places` are the rows that `other` is for. It wins a tie, so a row of zeros ends as plain zeros."""
        places = torch.arange(len(self.codes)) if places is None else places
        better = (other.captured >= self.captured[places]).nonzero()[:, 0]
        places, device = places[better], self.codes.device
        self.codes[places.to(device)] = other.codes[better.to(device)]
        self.scales[places], self.captured[places] = other.scales[better], other.captured[better]


class _Rows:
    def __init__(self, code: TrellisCode, values: Tensor) -> None:
        self.code, self.values, self._integers = code, values, values.int()

    def energy(self) -> Tensor:
        coarse = (self._integers + 128).bitwise_right_shift_(8)
        return _row_sums(coarse.mul_(coarse)) * 256**2

    def trellis_coded(self, towards_unclipped: float) -> _Attempt:
        means = _row_sums(self._integers.abs()).clamp_min(1) / self.values.shape[1]
        gains = (1 - towards_unclipped) * BEST_MEAN[self.code.bits] / means + towards_unclipped * int8.LARGEST / PEAK
        targets = self.values * (gains * TARGET_STEPS).float()[:, None].to(self.values.device)
        return self._attempt(_trellis_symbols(self.code, targets), sign=1)

    def plainly_rounded(self, peak: float) -> _Attempt:
        """The largest magnitude is put at `peak` steps. The scale's sign marks the row, so the symbols are negated."""
        return self._attempt(_plain_symbols(self.code, self.values * (-peak / PEAK)), sign=-1)

    def _attempt(self, symbols: Tensor, sign: int) -> _Attempt:
        """It is judged by what its bytes decode to."""
        codes = self.code.pack(symbols)
        decoded = self.code.decode(codes, self.values.new_full((len(codes), 1), sign), symbols.shape[1]).int()
        agreement = (sign * _row_sums(decoded * self._integers)).clamp_min(0)
        sizes = agreement / _row_sums(decoded.mul_(decoded)).clamp_min(1)
        return _Attempt(codes, sizes.copysign(torch.tensor(sign)), sizes * agreement)


def _row_sums(integers: Tensor) -> Tensor:
    return integers.sum(1).cpu().double()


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
    """Viterbi's search for each row's cheapest path, as windows. It begins and ends in its seam, if one is given."""
    size, windows = CPU_BATCH if targets.is_cpu else ACCELERATOR_BATCH, targets.new_empty(targets.shape)
    for start in range(0, len(targets), size):
        own = slice(start, start + size)
        ends = None if seams is None else seams[own].long()[None]
        windows[own] = _search(TrellisCode(bits), targets[own].T.int().contiguous(), ends, levels[0]).T
    return windows


# An operator, so that backends/trellis.py can give it a faster kernel for each device.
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
