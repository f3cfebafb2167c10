"""The few directions that span a curve."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

# Relative. Half a unit in BF16's last place, or 54 dB.
BF16_ROUNDING = 2.0**-9
# Beyond a quarter more than the rank. The last directions that mixtures find are the least exact.
SPARE_MIXTURES = 32


def fit_basis(points: Tensor) -> Tensor:
    """Orthonormal columns for [points, width], the most useful first. Each point counts alike, whatever its length.

    With the first columns as B, a point x is close to (x·B)·Bᵀ. The mean is among them, so no bias changes.
    """
    return _with_fixed_signs(torch.linalg.svd(F.normalize(points.float()), full_matrices=False).Vh.T)


def fit_leading_basis(batches: Callable[[], Iterable[Tensor]], shape: tuple[int, int], rank: int) -> Tensor:
    """The first `rank` columns of `fit_basis` and some rougher ones, with one batch of the points in memory at a time.

    Random mixtures of the points span their leading directions, and the basis is then fitted within that span.
    """
    point_count, width = shape
    count = min(rank + rank // 4 + SPARE_MIXTURES, width)
    mixtures, generator = torch.zeros(width, count), torch.Generator().manual_seed(0)
    for points in batches():
        mixtures.addmm_(F.normalize(points).T, torch.randn(len(points), count, generator=generator))
    span = torch.linalg.qr(mixtures).Q
    del mixtures
    coordinates = gathered((points @ span for points in batches()), (point_count, count))
    return _with_fixed_signs(span @ fit_basis(coordinates))


def gathered(batches: Iterable[Tensor], shape: tuple[int, int]) -> Tensor:
    """`torch.cat` would keep each batch among the next one's temporaries, and so fragment the heap."""
    whole, start = torch.empty(shape), 0
    for batch in batches:
        whole[start : start + len(batch)] = batch
        start += len(batch)
    return whole


def worst_errors(basis: Tensor, points: Tensor) -> Tensor:
    """At index r, the largest relative error that the first r columns leave on any of these points."""
    return errors_by_rank(basis, points).amax(0)


def errors_by_rank(basis: Tensor, points: Tensor) -> Tensor:
    """At [p, r], the relative error that the first r columns leave on point p."""
    points = F.normalize(points.float())
    coordinates = points @ basis
    beyond = (points - coordinates @ basis.T).square().sum(1, keepdim=True)
    dropped = torch.cat([coordinates.square(), beyond], 1).flip(1).cumsum(1).flip(1)
    return dropped.sqrt()


def _with_fixed_signs(columns: Tensor) -> Tensor:
    """In place. The signs are arbitrary, and differ between libraries."""
    return columns.mul_(torch.where(columns.amax(0) >= -columns.amin(0), 1, -1))
