"""Grouped experts: the linear layers of a mixture of experts (MoE), stacked in one 3-D weight."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.backends import BACKENDS, Problem, choose, relative_time
from dqc.layers import step_policy
from dqc.layers.base import QuantLayer
from dqc.layers.grouped_product import grouped_matmul
from dqc.layers.weight_pieces import WeightSource
from dqc.models.experts import GroupedLinear
from dqc.quant_methods import Fields, QuantSpec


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


class QuantExperts(QuantLayer, GroupedLinear):  # type: ignore[override, misc]
    """The weight is stored as the matrix [experts × out, in]. Each expert's rows go to a linear layer's backend."""

    pin: tuple[str, ...] = ()
    backend: str | None = None
    # That backend's time over the unquantized layer's.
    relative_time: float | None = None

    def __init__(self, original: GroupedLinear, spec: QuantSpec, fields: Fields) -> None:
        super().__init__(original, spec, fields)
        self._spec_json = spec.to_json()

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

    @property
    def kernel(self) -> str:
        return BACKENDS[self.backend].label if self.backend else "not chosen yet"

    def problem(self, device: torch.device, dtype: torch.dtype, wide: bool = False) -> Problem:
        return Problem(self.spec.matmul(wide), self.out_features, self.in_features, dtype, device)

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Choose the backend ahead of the first call."""
        if device.type != "meta":
            problem = self.problem(device, dtype)
            self.backend = choose(problem, self.pin).name
            self.relative_time = relative_time(problem, self.backend)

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
