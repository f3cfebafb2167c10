"""One layer's error beside its format's, over all of its rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.errors import DqcError
from dqc.io.progress import Advance
from dqc.tools.audit.expected import Format, energy_of
from dqc.tools.audit.pairs import Pair

# One wrong scale hardly shows in a large layer's total, so each row is judged too. Chance moves a row's error more.
ROW_ALLOWANCE = 2.5
# In a shorter row, chance can do anything.
SHORTEST_ROW = 64


@dataclass(frozen=True)
class Measurement:
    """Sums of squares, for each row."""

    base: Tensor
    error: Tensor
    expected: Tensor
    columns: int

    def relative(self, energy: Tensor) -> float:
        """Against a base of zeros, any error is the whole."""
        total = float(self.base.sum())
        return (float(energy.sum()) / total) ** 0.5 if total else float(energy.sum() != 0)

    @property
    def is_finite(self) -> bool:
        return not self.error.isnan().any()

    def limit(self, format: Format) -> Tensor:
        return format.allowance**2 * self.expected + format.floor**2 * self.base

    def odd_rows(self, format: Format) -> Tensor:
        """Which are far past their own limit, and past their share of the layer's."""
        if self.columns < SHORTEST_ROW:
            return torch.zeros_like(self.base, dtype=torch.bool)
        limit = self.limit(format)
        usual = self.base * self.relative(limit) ** 2
        return self.error > ROW_ALLOWANCE**2 * torch.maximum(limit, usual)

    def is_explained(self, format: Format) -> bool:
        return bool(self.error.sum() <= self.limit(format).sum()) and not self.odd_rows(format).any()


def measure(pair: Pair, advance: Advance) -> Measurement:
    base, error, expected = torch.empty(3, pair.base.rows, dtype=torch.float64)
    scale = 1 if pair.mul_scale is None else pair.mul_scale
    for start in range(0, pair.base.rows, pair.band_rows):
        band = slice(start, min(start + pair.band_rows, pair.base.rows))
        rows, original = pair.rows(band.start, band.stop)
        # Masks hold -inf on purpose.
        difference = (rows.values - rows.base).masked_fill_(rows.values == rows.base, 0)
        if original.isnan().any() and pair.inputs is None:
            raise DqcError(f"{pair.base.name} holds NaN in the base. Download or export the base again.")
        base[band] = energy_of(original.nan_to_num(0, 0, 0))
        error[band] = energy_of(difference * scale).nan_to_num_(torch.nan, torch.nan)
        expected[band] = energy_of(rows.noise * scale).nan_to_num_(0, 0)
        advance((band.stop - band.start) * pair.base.columns)
    return Measurement(base, error, expected, rows.base.shape[1])
