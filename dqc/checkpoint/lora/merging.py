"""A model's tensors with LoRAs merged in, computed as they are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from dqc.checkpoint.lazy_tensors import Computed
from dqc.checkpoint.lora.keys import Layer
from dqc.checkpoint.lora.matrices import Matrix, stacked, stored
from dqc.checkpoint.lora.updates import Update
from dqc.checkpoint.maker_names import Rows
from dqc.checkpoint.tensor_files import ReadableTensor


@dataclass(frozen=True)
class Change:
    layer: Layer
    update: Update
    # What the update's rows stand for. A fused layer spans several tensors.
    targets: Sequence[Rows]
    strength: float

    def split(self, matrix: Matrix) -> Iterator[tuple[Rows, Matrix]]:
        """A matrix of the update's shape, cut up among the targets."""
        first = 0
        for rows in self.targets:
            yield rows, matrix.between(first, first := first + rows.stop - rows.start)


# In the order to apply them, which matters where one is a DoRA.
ModelChanges = list[Change]


class MergedTensor(Computed):
    """In FP32, since rounding the sum to BF16 would erase a weak LoRA."""


def with_loras(tensors: Mapping[str, ReadableTensor], changes: ModelChanges | None) -> dict[str, ReadableTensor]:
    """A model's tensors by their current names, with a `MergedTensor` for each that the LoRAs change."""
    merged = dict(tensors)
    for change in changes or ():
        before = stacked([stored(merged[name]).between(start, stop) for name, start, stop in change.targets])
        by_tensor: dict[str, list[tuple[Rows, Matrix]]] = {}
        for rows, values in change.split(change.update.applied(before, change.strength)):
            by_tensor.setdefault(rows.name, []).append((rows, values))
        for name, parts in by_tensor.items():
            old = merged[name]
            merged[name] = MergedTensor(old.path, torch.float32, old.shape, _overlaid(stored(old), parts).rows)
    return merged


def _overlaid(old: Matrix, parts: list[tuple[Rows, Matrix]]) -> Matrix:
    bands, end = [], 0
    for rows, values in sorted(parts, key=lambda part: part[0]):
        bands += [old.between(end, rows.start), values]
        end = rows.stop
    return stacked([*bands, old.between(end, old.height)])
