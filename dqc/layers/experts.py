"""Grouped experts: the linear layers of a mixture of experts (MoE), stacked in one 3-D weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.backends import Problem, choose
from dqc.layers import step_policy
from dqc.layers.linear import MatmulLayer
from dqc.layers.product import dense_weight, multiply
from dqc.layers.weight_pieces import WeightSource
from dqc.models.experts import GroupedLinear, segments
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.weight import field_blocks, part_of

_spec_of = cache(QuantSpec.from_json)


def experts_as_matrix(layer: GroupedLinear, source: WeightSource) -> WeightSource:
    """From a source with a row for each expert, the matrix [experts × out, in]."""

    @lru_cache(maxsize=1)  # An expert is several pieces.
    def matrix(expert: int) -> Tensor:
        values = source.read(expert, expert + 1).reshape(layer.shape[1:])
        return values.T.contiguous() if layer.is_transposed else values

    def read(start: int, stop: int) -> Tensor:
        firsts = range(start - start % layer.out_features, stop, layer.out_features)
        return torch.cat([matrix(at // layer.out_features)[max(start - at, 0) : stop - at] for at in firsts])

    return WeightSource(source.name, layer.num_experts * layer.out_features, layer.in_features, read)


class QuantExperts(MatmulLayer, GroupedLinear):  # type: ignore[override, misc]
    """The weight is stored as the matrix [experts × out, in]. Each expert's rows go to a linear layer's backend."""

    as_matrix = experts_as_matrix

    @staticmethod
    def weight_name(layer_name: str) -> str:
        return layer_name

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype

    @property
    def device(self) -> torch.device:
        return self.weight_codes.device

    @property
    def columns(self) -> int:
        return self.in_features

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.device.type != "cpu":  # A move to the CPU is usually an offload.
            self.prepare(self.device, self.compute_dtype)
        return self

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        stack = super().dequantize(dtype).reshape(self.num_experts, self.out_features, self.in_features)
        return stack.mT.contiguous() if self.is_transposed else stack

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        if not rows.is_meta and torch.is_autocast_enabled(rows.device.type):
            rows = rows.to(torch.get_autocast_dtype(rows.device.type))
        fields, wide = self.fields, bool(self.spec.wide_steps) and step_policy.current.wide
        layer = list(fields.values()), " ".join(fields), self._spec_json, self.out_features
        return grouped_matmul(rows, ends, *layer, wide, " ".join(self.pin))


class QuantSwiGLUExperts(nn.Module):
    """NucleusMoE's `SwiGLUExperts`, with one call for each projection.

    Its own loop makes a call for each expert, on which offload hooks would move them all; and the compiler does not
    let a module stand in for the weight of its `grouped_mm`.
    """

    gate_up_proj: QuantExperts
    down_proj: QuantExperts

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(original))

    def forward(self, x: Tensor, num_tokens_per_expert: Tensor) -> Tensor:
        # A cumsum. Inductor fails on that of a `torch.full` whose value is a dynamic size, as these counts are.
        ends = num_tokens_per_expert.expand(self.down_proj.num_experts, -1).tril().sum(1)
        gate, up = self.gate_up_proj(x, ends).chunk(2, dim=-1)
        return self.down_proj(F.silu(gate) * up, ends)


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
