"""Let a module stand where a mixture of experts (MoE) expects its 3-D weight.

Each model multiplies by that weight in its own way: an expert at a time, with `bmm`, or with `grouped_mm`. All of
them become one call of the module, so the model's own `forward` stays, and hooks on the module fire.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.errors import warn_once

_MATMULS = ("matmul", "__matmul__", "mm", "bmm")
# The last is transformers' operator for where torch's cannot run.
_GROUPED_MATMULS = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")


def segments(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """(expert, its rows) for each expert that has any."""
    return ((expert, slice(*span)) for expert, span in enumerate(pairwise([0, *ends.tolist()])) if span[0] < span[1])


class GroupedLinear(nn.Module):
    """A 3-D parameter as a module, which answers as that parameter would."""

    def __init__(self, weight: nn.Parameter, is_transposed: bool) -> None:
        """`weight` is [experts, out, in], or [experts, in, out] if `is_transposed`."""
        super().__init__()
        self.weight, self.bias, self.is_transposed = weight, None, is_transposed
        self.shape = weight.shape
        self.num_experts, self.out_features, self.in_features = (weight.mT if is_transposed else weight).shape

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]. The rows are sorted by expert, and each expert's end where `ends` says."""
        result = rows.new_zeros(rows.shape[0], self.out_features)
        for expert, own in segments(ends):
            result[own] = F.linear(rows[own], self.weight[expert].T if self.is_transposed else self.weight[expert])
        return result

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def numel(self) -> int:
        return self.shape.numel()

    def transpose(self, first: int, second: int) -> ExpertView | Tensor:
        return ExpertView(self).transpose(first, second)

    def __getitem__(self, experts: Any) -> ExpertView | Tensor:
        if isinstance(experts, int):
            return ExpertView(self, range(self.num_experts)[experts])  # The IndexError ends an iteration.
        is_index = isinstance(experts, Tensor) and experts.ndim < 2 and experts.dtype != torch.bool
        return ExpertView(self, experts) if is_index else self.weight[experts]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {})

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, in_features={self.in_features}, out_features={self.out_features}"


class ExpertView:
    """`weight[experts]`, with its last two dimensions swapped if `is_swapped`. It holds no values."""

    def __init__(self, layer: GroupedLinear, experts: Any = None, is_swapped: bool = False) -> None:
        self.layer, self.experts, self.is_swapped = layer, experts, is_swapped

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.dtype

    @property
    def device(self) -> torch.device:
        return self.layer.device

    @property
    def ndim(self) -> int:
        return 3 if self.experts is None else 2 + getattr(self.experts, "ndim", 0)

    @property
    def is_input_major(self) -> bool:
        """Whether each matrix is [in, out], and so goes on the right of a matmul."""
        return self.layer.is_transposed != self.is_swapped

    def transpose(self, first: int, second: int) -> ExpertView | Tensor:
        if {first % self.ndim, second % self.ndim} == {self.ndim - 2, self.ndim - 1}:
            return ExpertView(self.layer, self.experts, not self.is_swapped)
        return self.values().transpose(first, second)

    def values(self) -> Tensor:
        weight = self.layer.weight if self.experts is None else self.layer.weight[self.experts]
        return weight.mT if self.is_swapped else weight

    def __getattr__(self, name: str) -> Any:
        """A tensor's other methods, such as `float`, work on the dequantized values."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _warn_of_dequantizing(name)
        return getattr(self.values(), name)

    def apply_to(self, x: Tensor) -> Tensor:
        """[..., in] -> [..., out] for one expert; [experts, tokens, in] -> [experts, tokens, out] for several."""
        everyone = torch.arange(self.layer.num_experts, device=x.device)
        if self.ndim == 2:
            rows = x.reshape(-1, x.shape[-1])
            ends = (everyone >= everyone[self.experts]) * rows.shape[0]
            return self.layer(rows, ends).view(*x.shape[:-1], self.layer.out_features)
        experts, order = (everyone if self.experts is None else everyone[self.experts]).sort()
        ends = torch.searchsorted(experts, everyone, right=True) * x.shape[1]
        return self.layer(x[order].flatten(0, 1), ends).unflatten(0, x.shape[:2])[order.argsort()]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {})


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function that was given experts' weights. All but the products get dequantized values."""
    args = tuple(_as_view(argument) for argument in args)
    name, left, right = func.__name__, args[0] if args else None, args[1] if len(args) > 1 else None
    extras = [*args[2:], *(value for value in kwargs.values() if value is not None)]
    if isinstance(right, ExpertView) and isinstance(left, Tensor):
        if name == "linear" and right.ndim == 2 and not right.is_input_major:
            return sum((bias for bias in extras if bias is not None), right.apply_to(left))
        if name in _MATMULS and right.is_input_major and (right.ndim == 2 or name == "bmm") and not extras:
            return right.apply_to(left)
        if name in _GROUPED_MATMULS and right.is_input_major and right.experts is None and len(extras) == 1:
            return right.layer(left, extras[0])
    if isinstance(left, ExpertView) and isinstance(right, Tensor) and name == "bmm" and not left.is_input_major:
        return left.apply_to(right.mT).mT
    _warn_of_dequantizing(name)
    return func(*_with_values(args), **{key: _with_values(value) for key, value in kwargs.items()})


def _as_view(value: Any) -> Any:
    return ExpertView(cast(GroupedLinear, value)) if isinstance(value, torch.nn.Module) else value


def _with_values(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_with_values(item) for item in value)
    view = _as_view(value)
    return view.values() if isinstance(view, ExpertView) else value


def _warn_of_dequantizing(name: str) -> None:
    if not torch.compiler.is_compiling():
        warn_once(f"Quantized experts are dequantized for {name}, which is right but slow. --ignore them for speed.")
