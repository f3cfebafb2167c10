"""How far one tensor is from another."""

from __future__ import annotations

import torch
from pydantic import BaseModel
from torch import Tensor


class TensorError(BaseModel):
    relative_l2: float
    cosine: float
    mae: float
    rmse: float
    max: float


class LayerError(BaseModel):
    name: str
    method: str
    relative_l2: float | None


def tensor_error(reference: Tensor, candidate: Tensor) -> TensorError | None:
    """None if either holds NaN or Inf."""
    a, b = (tensor.detach().cpu().double().flatten() for tensor in (reference, candidate))
    difference = (b - a).abs()
    if not difference.isfinite().all():
        return None
    tiny = torch.finfo(torch.float32).tiny
    return TensorError(
        relative_l2=float(difference.norm() / a.norm().clamp_min(tiny)),
        cosine=float(a.dot(b) / (a.norm() * b.norm()).clamp_min(tiny)) if difference.any() else 1.0,
        mae=float(difference.mean()),
        rmse=float(difference.square().mean().sqrt()),
        max=float(difference.max()),
    )
