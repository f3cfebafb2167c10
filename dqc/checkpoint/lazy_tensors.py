"""Tensors that are cut from others or computed from them, a piece at a time, and only when they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.tensor_files import ReadableTensor


class Run(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor."""

    base: ReadableTensor
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Spliced(ReadableTensor):
    """Runs laid end to end: all that reshaping, and splitting or joining along the first dimension, can make."""

    runs: tuple[Run, ...]

    def read(self, start: int, stop: int) -> Tensor:
        parts = [run.base.read(run.start, run.stop) for run in runs_of(self, start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat([torch.empty(0, dtype=self.dtype), *parts])


@dataclass(frozen=True, eq=False)
class Computed(ReadableTensor):
    # (first row, end row) -> those rows.
    compute: Callable[[int, int], Tensor]

    def read(self, start: int, stop: int) -> Tensor:
        columns = self.numel // self.shape[0]
        rows = self.compute(start // columns, -(-stop // columns))
        # A strided view can flatten to another, and readers take the storage's order for the elements'.
        return rows.reshape(-1)[start % columns :][: stop - start].contiguous()


def runs_of(tensor: ReadableTensor, start: int, stop: int) -> list[Run]:
    """Where these elements come from. No base is itself `Spliced`."""
    if not isinstance(tensor, Spliced):
        return [Run(tensor, start, stop)]
    runs, position = [], 0
    for base, first, end in tensor.runs:
        low, high = max(start - position, 0), min(stop - position, end - first)
        if low < high:
            runs.append(Run(base, first + low, first + high))
        position += end - first
    return runs


def splice(parts: Iterable[Run], shape: Sequence[int]) -> Spliced:
    parts = list(parts)
    runs = tuple(run for part in parts for run in runs_of(*part))
    return Spliced(parts[0].base.path, parts[0].base.dtype, tuple(shape), runs)


def reshaped(tensor: ReadableTensor, shape: Sequence[int]) -> Spliced:
    return splice([Run(tensor, 0, tensor.numel)], shape)


def mapped(
    matrix: ReadableTensor, convert: Callable[[Tensor], Tensor], dtype: torch.dtype, shape: Sequence[int]
) -> Computed:
    """Each row of the result is made from the same row of `matrix`."""
    return Computed(matrix.path, dtype, tuple(shape), lambda start, stop: convert(matrix.rows(start, stop)))


def cropped(matrix: ReadableTensor, rows: int, columns: int) -> Computed:
    return mapped(matrix, lambda values: values[:, :columns], matrix.dtype, (rows, columns))
