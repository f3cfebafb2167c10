"""The few directions that span a curve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

# Relative. Half a unit in BF16's last place, or 54 dB.
BF16_ROUNDING = 2.0**-9


def fit_basis(points: Tensor) -> Tensor:
    """Orthonormal columns for [points, width], the most useful first. Each point counts alike, whatever its length.

    With the first columns as B, a point x is close to (x·B)·Bᵀ. The mean is among them, so no bias changes.
    """
    directions = torch.linalg.svd(F.normalize(points.float()), full_matrices=False).Vh
    # The signs are arbitrary, and differ between libraries.
    signs = directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
    return (directions * signs).T


def worst_errors(basis: Tensor, points: Tensor) -> Tensor:
    """At index r, the largest relative error that the first r columns leave on any of these points."""
    points = F.normalize(points.float())
    coordinates = points @ basis
    beyond = (points - coordinates @ basis.T).square().sum(1, keepdim=True)
    dropped = torch.cat([coordinates.square(), beyond], 1).flip(1).cumsum(1).flip(1)
    return dropped.amax(0).sqrt()
