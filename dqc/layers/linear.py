"""The quantized `nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from dqc.backends import BACKENDS, Problem, choose, relative_time
from dqc.layers import step_policy
from dqc.layers.base import QuantLayer
from dqc.layers.product import Shortcut, multiply
from dqc.quant_methods import Fields, QuantSpec


class MatmulLayer(QuantLayer):
    """A layer that a backend runs."""

    in_features: int
    out_features: int
    few_rows: bool = False
    pin: tuple[str, ...] = ()
    backend: str | None = None
    # That backend's time over the unquantized layer's.
    relative_time: float | None = None

    def __init__(self, original: nn.Module, spec: QuantSpec, fields: Fields) -> None:
        super().__init__(original, spec, fields)
        self._spec_json = spec.to_json()

    @property
    def kernel(self) -> str:
        return BACKENDS[self.backend].label if self.backend else "not chosen yet"

    def problem(self, device: torch.device, dtype: torch.dtype, wide: bool = False) -> Problem:
        return Problem(self.spec.matmul(wide), self.out_features, self.in_features, dtype, device, self.few_rows)

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Choose the backend for where the layer will run."""
        if device.type != "meta":
            problem = self.problem(device, dtype)
            self.backend = choose(problem, self.pin).name
            self.relative_time = relative_time(problem, self.backend)


class QuantLinear(MatmulLayer, nn.Linear):  # type: ignore[override, misc]
    """It subclasses `nn.Linear` because peft and leaf-level offload test for that."""

    # For the step policy's wide steps.
    wide_backend: str | None = None
    _prepared_for: tuple[torch.device, torch.dtype] | None = None
    _shortcut: Shortcut | None = None

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type != "meta" and self._prepared_for != (device, dtype):
            super().prepare(device, dtype)
            problem, backend = self.problem(device, dtype), BACKENDS[str(self.backend)]
            if self.spec.wide_steps:
                self.wide_backend = choose(self.problem(device, dtype, wide=True), self.pin).name
            self._shortcut = None if self.pin else Shortcut.of(self.spec, problem, backend)
            self._prepared_for = device, dtype

    def forward(self, input: Tensor) -> Tensor:
        stored = self._parameters  # `self.bias` is slow, but it alone finds a parametrized bias.
        return self.with_bias(input, stored["bias"] if "bias" in stored else self.bias)  # noqa: SIM401

    def with_bias(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """For an owner, such as vLLM's layers, that keeps the bias itself."""
        kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu else input.device.type  # The last is slow to read.
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self.with_bias(input.to(torch.get_autocast_dtype(kind)), bias)
        *batch, features = input.shape
        if features != self.in_features:
            raise RuntimeError(f"The input has {features} features, but this layer takes {self.in_features}.")
        needs_grad = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
        shortcut = None if kind != "cpu" or needs_grad or torch.compiler.is_compiling() else self._shortcut
        if shortcut and shortcut.takes(input):
            stored: Any = self._parameters
            return shortcut.multiply(input, stored["weight_codes"], stored["weight_scale"], bias)
        rows = input if len(batch) == 1 else input.contiguous().view(-1, features)
        result = _StraightThrough.apply(rows, self, bias) if needs_grad else self._multiply(rows, bias)
        return result if len(batch) == 1 else result.view(*batch, self.out_features)

    def _multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if rows.shape[0] == 0:
            return rows.new_empty(0, self.out_features)
        wide = bool(self.spec.wide_steps) and step_policy.current.wide
        backend = self.wide_backend if wide else self.backend
        # Offload hooks and autocast bring inputs of another device or dtype without telling the layer.
        if backend is None or self._prepared_for != (rows.device, rows.dtype):
            if not torch.compiler.is_compiling():  # A change to the layer would invalidate the graph being built.
                self.prepare(rows.device, rows.dtype)
            problem = self.out_features, self.in_features, rows.dtype, rows.device, self.few_rows
            backend = choose_late(self._spec_json, wide, problem, self.pin)
        return multiply(BACKENDS[backend], self.spec, self.fields, rows, bias, wide)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.weight_codes.device
        super()._apply(fn, recurse)
        device = self.weight_codes.device
        # A move to the CPU is usually an offload, after which the layer runs on its accelerator again.
        was_on_accelerator = before != device or (self._prepared_for and self._prepared_for[0] != device)
        if device.type != "cpu" or not was_on_accelerator:
            self.prepare(device, self.compute_dtype)
        return self


@torch.compiler.assume_constant_result
def choose_late(
    spec_json: str, wide: bool, problem: tuple[int, int, torch.dtype, torch.device, bool], pin: tuple[str, ...]
) -> str:
    """It takes plain values, since torch 2.11 passes no layer or dataclass to a function that it runs while tracing."""
    return choose(Problem(QuantSpec.from_json(spec_json).matmul(wide), *problem), pin).name


class _StraightThrough(torch.autograd.Function):
    """Rounding has a zero gradient, so pass on that of the dequantized layer. Only the weight is frozen."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: QuantLinear, bias: Tensor | None) -> Tensor:
        ctx.layer = layer
        result = layer._multiply(rows, bias)
        return result.clone() if result._is_view() else result  # Callers may change the output in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        for_rows, _, for_bias = ctx.needs_input_grad
        row_gradient = gradient @ ctx.layer.dequantize(gradient.dtype) if for_rows else None
        return row_gradient, None, gradient.sum(0) if for_bias else None
