"""The Hadamard rotation (as in QuaRot), in groups of columns. It spreads an outlier over its neighbours.

The matrix is a Kronecker power of the 4×4 with −1 on its antidiagonal, scaled to be orthogonal. It is its own inverse,
so rotating both the input and the weight leaves their product as it was.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

GROUPS = (256, 64, 16, 4)


def group_for(limit: int, columns: int) -> int:
    """The widest group up to `limit` that divides `columns`, or 0 if none does."""
    for group in GROUPS:
        if group <= limit and columns % group == 0:
            return group
    return 0


def rotate(matrix: Tensor, limit: int) -> Tensor:
    """In FP32, with a fixed order of sums that the kernels share, so that every device gives the same codes."""
    rows, columns = matrix.shape
    values, stride = matrix.float(), 1
    while stride < group_for(limit, columns):
        fours = values.reshape(rows, columns // (4 * stride), 4, stride)
        a, b, c, d = fours.unbind(2)
        half = ((a + b) + (c + d)) * 0.5
        values = torch.stack((half - d, half - c, half - b, half - a), dim=2).reshape(rows, columns)
        stride *= 4
    return values


def rotate_by_matmul(matrix: Tensor, limit: int) -> Tensor:
    """Quicker, and in the matrix's dtype, for values that are not quantized afterwards."""
    if not (group := group_for(limit, matrix.shape[1])):
        return matrix
    build = _hadamard if torch.compiler.is_compiling() else _remembered_hadamard
    return (matrix.reshape(-1, group) @ build(group, matrix.device, matrix.dtype)).reshape(matrix.shape)


def _hadamard(group: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    index = torch.arange(group, device=device)
    differing = index[:, None] ^ index
    # An entry changes sign for each base-4 digit in which its row and column add up to 3.
    flips = sum((differing >> shift & 3 == 3).int() for shift in (0, 2, 4, 6))
    return ((1 - 2 * (flips % 2)) / group**0.5).to(dtype)  # type: ignore[union-attr]


@cache
def _remembered_hadamard(group: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # Or autograd could never use it.
        return _hadamard(group, device, dtype)
