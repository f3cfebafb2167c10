"""One part of a LoRA file against one model: every layer becomes a change, or a problem."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from dqc.checkpoint.lora.matrices import Matrix, MisfitError
from dqc.checkpoint.lora.merging import Change, ModelChanges
from dqc.checkpoint.lora.names import ModelNames
from dqc.checkpoint.lora.reading import Layers
from dqc.checkpoint.maker_names import Rows

# Two spellings of one change may differ by their storage dtype's rounding.
_SAME_CHANGE = 0.02


class Fit(NamedTuple):
    changes: ModelChanges
    # Key -> why it cannot be merged.
    problems: dict[str, str]


def fit(layers: Layers, names: ModelNames, strength: float) -> Fit:
    changes: ModelChanges = []
    problems: dict[str, str] = {}
    for layer, updates in layers:
        try:
            changes += [Change(layer, *names.place(layer, update), strength) for update in updates]
        except MisfitError as misfit:
            problems |= dict.fromkeys(layer.keys, str(misfit))
    return Fit(changes, problems) if problems else _without_repeats(changes)


class _Band(NamedTuple):
    """The rows of one tensor that a change covers."""

    rows: Rows
    values: Matrix
    change: Change

    def overlap(self, other: _Band) -> Matrix:
        start, stop = max(self.rows.start, other.rows.start), min(self.rows.stop, other.rows.stop)
        return self.values.between(start - self.rows.start, stop - self.rows.start)


def _without_repeats(changes: ModelChanges) -> Fit:
    """Some files hold a layer twice, fused and apart, to suit two loaders. Adding both would double its strength."""
    seen: defaultdict[str, list[_Band]] = defaultdict(list)
    kept: ModelChanges = []
    problems: dict[str, str] = {}
    for change in sorted(changes, key=lambda change: -len(change.targets)):
        bands = [_Band(rows, values, change) for rows, values in change.split(change.update.values)]
        clashes = [
            (band, earlier)
            for band in bands
            for earlier in seen[band.rows.name]
            if earlier.change.layer is not change.layer and band.overlap(earlier).height > 0
        ]
        if not clashes:
            kept.append(change)
            for band in bands:
                seen[band.rows.name].append(band)
        elif sum(_repeated_rows(*clash) for clash in clashes) != change.update.values.height:
            reason = f"{clashes[0][1].change.layer.keys[0]} makes another change to the same layer"
            problems |= dict.fromkeys(change.layer.keys, reason)
    return Fit(kept, problems)


def _repeated_rows(one: _Band, other: _Band) -> int:
    """How many rows the two share, if both are plain sums that agree on them."""
    if any(band.change.update.magnitudes or band.change.update.replaces for band in (one, other)):
        return 0
    pairs = zip(one.overlap(other).bands(), other.overlap(one).bands(), strict=True)
    agree = all((ours - theirs).norm() <= _SAME_CHANGE * theirs.norm() for ours, theirs in pairs)
    return one.overlap(other).height * agree
