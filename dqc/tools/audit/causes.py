"""Why a layer is further off than its format explains. A cause is named only if undoing it mends the worst rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.kernels.cpu.launchers import rotate_quickly
from dqc.quant_methods.rotation import GROUPS, group_for
from dqc.tools.audit.expected import Format, energy_of
from dqc.tools.audit.measuring import Measurement
from dqc.tools.audit.pairs import Pair, Rows
from dqc.tools.audit.schema import Cause, Finding

SAMPLE_ROWS, SAMPLE_VALUES = 256, 1 << 20
# A repair may leave this share of the energy that the format does not explain.
LEFT_OVER = 0.25
# A fit has at least this many values for each factor, or it could explain anything.
VALUES_PER_FACTOR = 16
# A tensor that is this far off has nothing of the base left.
UNRELATED_ERROR = 0.7


@dataclass(frozen=True)
class _Sample:
    """The rows around a layer's worst."""

    rows: Rows
    format: Format
    mul_scale: Tensor | float
    # Sums of squares.
    error: float
    expected: float
    floor: float

    @property
    def limit(self) -> float:
        return self.format.allowance**2 * self.expected + self.floor

    def is_mended_by(self, values: Tensor) -> bool:
        left = float(energy_of((values - self.rows.base) * self.mul_scale).sum())
        # Near the limit, any fit would get below it, so there a repair must come close to what is expected.
        explained = self.limit if self.error > 2 * self.limit else self.expected + self.floor
        return left <= self.limit < self.error and left - explained <= LEFT_OVER * (self.error - explained)


def diagnose(pair: Pair, measured: Measurement) -> Finding:
    if not measured.is_finite:
        return Finding(cause=Cause.NOT_FINITE, text="it holds NaN or Inf, or values too large to square")
    odd_rows = int(measured.odd_rows(pair.format).sum())
    has_few_odd_rows = 0 < odd_rows < len(measured.base) / VALUES_PER_FACTOR
    for is_local in (True, False) if has_few_odd_rows else (False,):
        if finding := _mending(_sample(pair, measured, is_local)):
            return finding
    if measured.relative(measured.error) > UNRELATED_ERROR:
        return Finding(cause=Cause.UNRELATED, text="other weights, or codes in another order")
    return Finding(cause=Cause.UNKNOWN, text="no pattern: a fine-tune, an earlier quantization, or unrecorded GPTQ")


def _mending(sample: _Sample) -> Finding | None:
    if not sample.rows.values.any():
        return Finding(cause=Cause.SCALE, text="zeros, as from a scale of 0")
    for cause, repairs in ((Cause.SCALE, _rescalings), (Cause.ROTATION, _rotations)):
        for text, values in repairs(sample):
            if sample.is_mended_by(values):
                return Finding(cause=cause, text=text)
    if rank := _rank_of_change(sample):
        return Finding(cause=Cause.MERGE, text=f"a merged LoRA: the change has a rank of about {rank}")
    return None


def _sample(pair: Pair, measured: Measurement, is_local: bool) -> _Sample:
    """With `is_local` it is as small as can be, so that the few wrong rows are not lost among sound ones."""
    unit, total = pair.format.block_rows, pair.base.rows
    count = unit if is_local else max(min(SAMPLE_ROWS, SAMPLE_VALUES // pair.base.columns) // unit, 1) * unit
    worst = int((measured.error - measured.limit(pair.format)).argmax())
    start = min(worst, max(total - count + unit - 1, 0)) // unit * unit
    span = slice(start, min(start + count, total))
    rows, _ = pair.rows(span.start, span.stop)
    error, expected, base = (float(part[span].sum()) for part in (measured.error, measured.expected, measured.base))
    scale = 1.0 if pair.mul_scale is None else pair.mul_scale
    return _Sample(rows, pair.format, scale, error, expected, pair.format.floor**2 * base)


def _rescalings(sample: _Sample) -> Iterator[tuple[str, Tensor]]:
    """From the fewest factors to the most."""
    values, base, _ = sample.rows
    rows, columns = values.shape
    factor = float((values * base).sum() / base.square().sum())
    if values.numel() >= VALUES_PER_FACTOR:
        subject = "a row's values are" if rows == 1 else "its values are"
        yield f"a bad scale: {subject} {factor:.3g} times the base's", values / factor
    if columns >= VALUES_PER_FACTOR:
        yield "bad scales for its rows", _rescaled(values, base)
    if rows >= VALUES_PER_FACTOR:
        yield "bad scales for its columns, as when smoothing is lost", _rescaled(values.T, base.T).T
    if columns % VALUES_PER_FACTOR == 0:
        group = sample.format.rotation
        blocks = (rotate_quickly(matrix, group).reshape(-1, VALUES_PER_FACTOR) for matrix in (values, base))
        yield "bad or misplaced scales for its blocks", rotate_quickly(_rescaled(*blocks).view(rows, columns), group)


def _rescaled(values: Tensor, base: Tensor) -> Tensor:
    """Each row, by the factor that brings it closest."""
    factors = (values * base).sum(1, keepdim=True) / values.square().sum(1, keepdim=True)
    return values * factors.nan_to_num_(0, 0, 0)


def _rotations(sample: _Sample) -> Iterator[tuple[str, Tensor]]:
    """A rotation is its own inverse. So one that is lost and one that is only claimed look alike."""
    values = sample.rows.values
    groups = [group for group in GROUPS if values.shape[1] % group == 0]
    stated = group_for(sample.format.rotation, values.shape[1])
    for group in groups:
        if group == stated:
            yield "a rotation that the file states, and its codes do not have", rotate_quickly(values, group)
        else:
            text = f"a lost rotation: its codes are rotated in groups of {group}, and the file does not say so"
            yield text, rotate_quickly(rotate_quickly(values, stated), group)


def _rank_of_change(sample: _Sample) -> int | None:
    """The fewest directions without which the error is no larger than the format's noise is without as many."""
    values, base, noise = sample.rows
    if (most := min(values.shape) // 2) < 2 or sample.error <= sample.limit:
        return None
    # Past the format's own noise, there is BF16's.
    white = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    noise = noise * sample.mul_scale + white * (sample.floor / white.numel()) ** 0.5
    left, explained = _tails((values - base) * sample.mul_scale), _tails(noise)
    allowance = sample.format.allowance
    if left[0] > 2 * allowance**2 * explained[0]:  # Clearly off, so the whole allowance cannot excuse it.
        allowance **= 2
    ranks = (left[1 : most + 1] <= allowance * explained[1 : most + 1]).nonzero()
    return int(ranks[0]) + 1 if len(ranks) else None


def _tails(matrix: Tensor) -> Tensor:
    """For each count from 0: the energy that is left without that many of the largest directions."""
    narrow = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    return torch.linalg.eigvalsh(narrow @ narrow.T).clamp_min(0).cumsum(0).flip(0)
