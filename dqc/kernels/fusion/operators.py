"""The fused kernels as torch operators. They are registered early, since a cached graph calls them with no rewrite."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dqc.kernels.fusion.program import LOAD, Program
from dqc.kernels.operator import operator
from dqc.quant_methods.scheme import ELEMENTS

_parse = cache(Program.from_json)


def _extent(inputs: list[Tensor], program: Program) -> tuple[Any, Any]:
    """The samples and tokens that the inputs broadcast to."""
    parts = next(step.operands for step in program.steps if step.op == LOAD)
    return inputs[parts[0]].shape[0], sum(inputs[part].shape[1] for part in parts)


def _empty_values(inputs: list[Tensor], program: str, group: int, dtype: torch.dtype) -> Tensor:
    samples, tokens = _extent(inputs, _parse(program))
    return inputs[0].new_empty(samples * tokens, _parse(program).width, dtype=dtype)


def _empty_codes(inputs: list[Tensor], program: str, group: int, element: str) -> list[Tensor]:
    codes = _empty_values(inputs, program, group, ELEMENTS[element].dtype)
    return [codes, codes.new_empty(codes.shape[0], 1, dtype=torch.float32)]


@operator(_empty_codes)
def fused_quantize(inputs: list[Tensor], program: str, group: int, element: str) -> list[Tensor]:
    """The codes and row scales of what `program` computes, after a Hadamard rotation in groups of `group` columns.

    Each input is [samples or 1, tokens or 1, columns].
    """
    from dqc.kernels.fusion import kernel

    codes, scales = _empty_codes(inputs, program, group, element)
    kernel.run(_parse(program), group, element, codes, scales, _extent(inputs, _parse(program))[1], inputs)
    return [codes, scales]


@operator(_empty_values)
def fused_rotate(inputs: list[Tensor], program: str, group: int, dtype: torch.dtype) -> Tensor:
    """The same, without quantizing, for weight-only layers."""
    from dqc.kernels.fusion import kernel

    values = _empty_values(inputs, program, group, dtype)
    kernel.run(_parse(program), group, None, values, None, _extent(inputs, _parse(program))[1], inputs)
    return values
