"""GPTQ: round one column at a time, and pass its error on to the columns that can make up for it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dqc.quant_methods import Quantized
from dqc.quant_methods.element import ELEMENTS

# Of the Hessian's mean diagonal, added to it: a few samples must not be fitted too closely.
DAMPING = 0.1
# Columns whose errors are passed on to the rest in one matmul.
BATCH = 128


def round_with_gptq(weight: Tensor, hessian: Tensor, nearest: Quantized) -> Quantized:
    """`weight` and `hessian` are in the basis of `nearest`, whose scales are kept. Important columns go first."""
    element, (rows, columns) = ELEMENTS[nearest.scheme.element], weight.shape
    order = hessian.diagonal().argsort(descending=True, stable=True)
    spread = _error_spread(hessian[order][:, order])
    blocks = nearest.scheme.split(torch.ones_like(weight)) * nearest.multipliers
    steps = blocks.flatten(2).flatten(0, 1)[:rows, :columns].T[order].clamp_min(torch.finfo(torch.float32).tiny)
    pending, codes = weight.T[order], torch.empty_like(steps)  # [columns, rows]
    for start in range(0, columns, BATCH):
        stop = min(start + BATCH, columns)
        for column in range(start, stop):
            codes[column] = element.round_(pending[column] / steps[column])
            error = pending[column].sub_(codes[column] * steps[column])
            pending[column + 1 : stop].addr_(spread[column, column + 1 : stop], error, alpha=-1)
        pending[stop:].addmm_(spread[start:stop, stop:].T, pending[start:stop], alpha=-1)
    return replace(nearest, codes=element.encode(codes[order.argsort()].T.contiguous()))


def _error_spread(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, each row divided by its diagonal."""
    identity = torch.eye(len(hessian), device=hessian.device)
    damped = hessian / hessian.diagonal().mean().clamp_min(torch.finfo(torch.float32).tiny) + DAMPING * identity
    # Factoring from the far corner gives that factor's inverse, which saves inverting the whole matrix.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse / inverse.diagonal()[:, None]
