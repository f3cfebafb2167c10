"""The fused kernels as torch operators. They are registered early, since a cached graph calls them with no rewrite.

Each input is [samples or 1, tokens or 1, columns]. `program` computes rows of `dtype` from them, which are rotated in
groups of `group` columns. Each operator returns the results of the one that it replaces, and then the side outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dqc.kernels.fusion.program import Program
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Scheme

if TYPE_CHECKING:
    from dqc.kernels.fusion.kernel import Ending

    Call = tuple[Program, Ending, list[Tensor], Tensor | None]

_parse = cache(Program.from_json)


def _quantizing(
    inputs: list[Tensor], program: str, group: int, element: str | None,
    dtype: torch.dtype = torch.bfloat16, result: Any = "codes", scale: str = "fp32", block_columns: int = WHOLE,
    block_rows: int = 1, outer_block: Any = None, tensor_scale: Tensor | None = None,
) -> Call:  # fmt: skip
    """With no element, the rows are only rotated."""
    from dqc.kernels.fusion.kernel import Ending

    outer_block = outer_block and tuple(outer_block)
    scheme = Scheme(element, scale, block_rows, block_columns, outer_block, group) if element else None
    return _parse(program), Ending(result, dtype, group, scheme, tensor_scale is not None), inputs, tensor_scale


def _empty(*arguments: Any) -> list[Tensor]:
    from dqc.kernels.fusion import kernel

    results, sides = kernel.empty_outputs(*_quantizing(*arguments))
    return results + sides


def _run(*arguments: Any) -> list[Tensor]:
    from dqc.kernels.fusion import check

    return check.run(*_quantizing(*arguments))


@operator(_empty)
def fused_quantize(
    inputs: list[Tensor], program: str, group: int, element: str,
    dtype: torch.dtype = torch.bfloat16, result: str = "codes", scale: str = "fp32", block_columns: int = WHOLE,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """`result` is "codes" with their scales, the same with "swizzled" block scales, or the rounded "values"."""
    scheme = scale, block_columns, block_rows, outer_block, tensor_scale
    return _run(inputs, program, group, element, dtype, result, *scheme)


@operator(lambda inputs, program, group, dtype: _empty(inputs, program, group, None, dtype, "values"))
def fused_rotate(inputs: list[Tensor], program: str, group: int, dtype: torch.dtype) -> list[Tensor]:
    """For weight-only layers."""
    return _run(inputs, program, group, None, dtype, "values")
