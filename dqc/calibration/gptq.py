"""GPTQ: round one column at a time, and pass its error on to the columns that can make up for it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from dqc.quant_methods import Quantized
from dqc.quant_methods.element import ELEMENTS
from dqc.quant_methods.trellis import encode_with_scales
from dqc.quant_methods.trellis_code import RING, TrellisCode

# Of the Hessian's mean diagonal, added to it: a few samples must not be fitted too closely.
DAMPING = 0.1
# Columns whose errors are passed on to the rest in one matmul.
BATCH = 128
# A ring of a trellis code is searched again each time that this many more of its columns are settled.
STAGE = 64


def round_with_gptq(weight: Tensor, hessian: Tensor, nearest: Quantized) -> Quantized:
    """`weight` and `hessian` are in the basis of `nearest`, whose scales are kept. Important columns go first."""
    if nearest.scheme.trellis is not None:
        codes = _trellis_codes(nearest.scheme.trellis, weight, _error_spread(hessian), nearest.scales)
        return replace(nearest, codes=codes)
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


def _trellis_codes(code: TrellisCode, weight: Tensor, spread: Tensor, scales: Tensor) -> Tensor:
    """A ring's columns are found together and in their own order, so errors are passed on by blocks (BlockLDLQ)."""
    pending, rings = weight.clone(), []
    for start in range(0, weight.shape[1], RING):
        stop = min(start + RING, weight.shape[1])
        wanted, within = pending[:, start:stop], spread[start:stop, start:stop]
        targets = wanted
        for settled in range(STAGE, stop - start + STAGE, STAGE):
            codes = encode_with_scales(code, targets, scales)
            values = code.decode(codes, scales, stop - start) * scales
            errors = torch.linalg.solve_triangular(within, wanted - values, upper=True, left=False)
            # Settled columns now aim at the values that they have, and the others make up for their errors.
            targets = wanted - errors[:, :settled] @ within[:settled]
        pending[:, stop:].addmm_(errors, spread[start:stop, stop:], alpha=-1)
        rings.append(codes)
    return torch.cat(rings, dim=1)


def _error_spread(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, each row divided by its diagonal."""
    identity = torch.eye(len(hessian), device=hessian.device)
    damped = hessian / hessian.diagonal().mean().clamp_min(torch.finfo(torch.float32).tiny) + DAMPING * identity
    # Factoring from the far corner gives that factor's inverse, which saves inverting the whole matrix.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse / inverse.diagonal()[:, None]
