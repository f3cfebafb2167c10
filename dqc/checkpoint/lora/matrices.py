"""Matrices that are computed a few rows at a time, in FP32, so that neither a LoRA nor its product sits in memory.

A tensor counts as a matrix with its first dimension for rows: a convolution is [out, in × kernel], a bias [out, 1].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.tensor_files import ReadableTensor

# Values in a band. Each step of a formula holds a temporary of this size.
BAND = 1 << 19


class MisfitError(Exception):
    """Why a layer of a LoRA cannot be merged, as a clause."""


class Matrix(NamedTuple):
    height: int
    width: int
    rows: Callable[[int, int], Tensor]

    @property
    def shape(self) -> list[int]:
        return [self.height, self.width]

    def whole(self) -> Tensor:
        return self.rows(0, self.height)

    def bands(self) -> Iterator[Tensor]:
        step = max(1, BAND // self.width)
        return (self.rows(start, min(start + step, self.height)) for start in range(0, self.height, step))

    def between(self, first: int, end: int) -> Matrix:
        return Matrix(end - first, self.width, lambda start, stop: self.rows(first + start, first + stop))

    def transposed(self) -> Matrix:
        return Matrix(self.width, self.height, lambda start, stop: self.whole().T[start:stop])

    def times(self, factor: float) -> Matrix:
        return self._replace(rows=lambda start, stop: self.rows(start, stop) * factor)

    def padded(self, width: int) -> Matrix:
        zeros = 0, width - self.width
        return Matrix(self.height, width, lambda start, stop: torch.nn.functional.pad(self.rows(start, stop), zeros))


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def stored(tensor: ReadableTensor) -> Matrix:
    return Matrix(*matrix_shape(tensor.shape), lambda start, stop: tensor.rows(start, stop).float())


def stacked(parts: Sequence[Matrix]) -> Matrix:
    def rows(start: int, stop: int) -> Tensor:
        found, first = [], 0
        for part in parts:
            if (low := max(start - first, 0)) < (high := min(stop - first, part.height)):
                found.append(part.rows(low, high))
            first += part.height
        return found[0] if len(found) == 1 else torch.cat(found)

    return Matrix(sum(part.height for part in parts), parts[0].width, rows)


def combined(operation: Callable[[Tensor, Tensor], Tensor], one: Matrix, other: Matrix) -> Matrix:
    """Element by element."""
    if one.shape != other.shape:
        raise MisfitError(f"its terms are {one.shape} and {other.shape}, which do not match")
    return one._replace(rows=lambda start, stop: operation(one.rows(start, stop), other.rows(start, stop)))


def product(up: Matrix, down: Matrix) -> Matrix:
    if up.width != down.height:
        raise MisfitError(f"its factors are {up.shape} and {down.shape}, which differ in rank")
    return Matrix(up.height, down.width, lambda start, stop: up.rows(start, stop) @ down.whole())


def tucker(up: Matrix, core: Matrix, down: Matrix) -> Matrix:
    """A convolution as a [rank, rank, *kernel] core between two 1×1 factors."""
    if core.width % down.height:
        raise MisfitError(f"its core is {core.shape} and its factor {down.shape}, which differ in rank")

    def rows(start: int, stop: int) -> Tensor:
        kernels = core.rows(start, stop).view(stop - start, down.height, -1)
        return torch.einsum("abk,bi->aik", kernels, down.whole()).flatten(1)

    return product(up, Matrix(core.height, down.width * core.width // down.height, rows))


def kronecker(outer: Matrix, inner: Matrix) -> Matrix:
    def block(row: int, start: int, stop: int) -> Tensor:
        part = inner.rows(max(start - row * inner.height, 0), min(stop - row * inner.height, inner.height))
        return (outer.rows(row, row + 1)[:, :, None] * part[:, None, :]).flatten(1)

    def rows(start: int, stop: int) -> Tensor:
        return torch.cat([block(row, start, stop) for row in range(start // inner.height, -(-stop // inner.height))])

    return Matrix(outer.height * inner.height, outer.width * inner.width, rows)
