"""The quantized matmul of grouped experts: each expert's rows go through `product.multiply`."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dqc.backends import Problem, choose
from dqc.layers.product import dense_weight, multiply
from dqc.models.experts import segments
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.weight import field_blocks, part_of


@cache
def _spec_of(spec_json: str) -> QuantSpec:
    return QuantSpec.from_json(spec_json)


def _fields_of_expert(spec: QuantSpec, fields: Fields, expert: int, height: int, width: int) -> tuple[Fields, slice]:
    """The whole blocks of rows that cover an expert, and where among those rows its own are."""
    blocks, first = field_blocks(spec), expert * height
    unit = math.lcm(*(blocks[field][0] or 1 for field in fields))
    rows = range(first - first % unit, math.ceil((first + height) / unit) * unit)
    own = {field: part_of(values, (blocks[field][0], 0), rows, range(width)) for field, values in fields.items()}
    return own, slice(first - rows.start, first - rows.start + height)


# One operator, so that the compiler meets neither the loop nor its sizes, which depend on the routing.
@torch.library.custom_op("dqc::grouped_matmul", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def grouped_matmul(
    rows: Tensor, ends: Tensor, stored: list[Tensor], names: str, spec_json: str, height: int, wide: bool, pin: str
) -> Tensor:
    """[rows, in] -> [rows, height]. `names` and `pin` are words, since an operator takes no list of strings."""
    spec, fields, width = _spec_of(spec_json), dict(zip(names.split(), stored, strict=True)), rows.shape[1]
    result = rows.new_zeros(rows.shape[0], height)
    with torch.autocast(rows.device.type, enabled=False):
        for expert, own in segments(ends):
            part, channels = _fields_of_expert(spec, fields, expert, height, width)
            problem = Problem(spec.matmul(wide), len(part["weight_codes"]), width, rows.dtype, rows.device)
            result[own] = multiply(choose(problem, tuple(pin.split())), spec, part, rows[own], None, wide)[:, channels]
    return result


@grouped_matmul.register_fake
def _empty_result(rows: Tensor, ends: Tensor, stored: Any, names: str, spec_json: str, height: int, *rest: Any) -> Any:
    return rows.new_empty(rows.shape[0], height)


@torch.library.custom_op("dqc::grouped_matmul_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _straight_through(
    gradient: Tensor, ends: Tensor, stored: list[Tensor], names: str, spec_json: str, width: int
) -> Tensor:
    """Rounding has a zero gradient, so pass on that of the dequantized experts, which are frozen."""
    spec, fields = _spec_of(spec_json), dict(zip(names.split(), stored, strict=True))
    result = gradient.new_zeros(gradient.shape[0], width)
    for expert, own in segments(ends):
        part, channels = _fields_of_expert(spec, fields, expert, gradient.shape[1], width)
        result[own] = gradient[own] @ dense_weight(spec, part, width, gradient.dtype)[channels]
    return result


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, ends, stored, names, spec_json = inputs[:5]
    ctx.save_for_backward(ends, *stored)
    ctx.layer = names, spec_json, rows.shape[1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    ends, *stored = ctx.saved_tensors
    return _straight_through(gradient, ends, stored, *ctx.layer), None, [None] * len(stored), *[None] * 5


_straight_through.register_fake(_empty_result)
grouped_matmul.register_autograd(_backward, setup_context=_remember)
