"""What a backend is asked, the reference that defines the answer, and the steps that backends have in common."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from dqc.backends.refusals import Cause, Refusal
from dqc.kernels.cpu.launchers import rotate_quickly
from dqc.quant_methods import Quantized, QuantSpec, Scheme
from dqc.quant_methods.scheme import narrow_to

T = TypeVar("T")


@dataclass(frozen=True)
class Problem:
    """One layer's matmul, on the device and in the dtype that will run it."""

    spec: QuantSpec
    out_features: int
    in_features: int
    dtype: torch.dtype
    device: torch.device
    # Modulation layers see one row for each sample, which favours other kernels than thousands of tokens do.
    few_rows: bool = False


class Backend(ABC):
    name: str
    # Native: the hardware multiplies the quantized values themselves. Emulated: they are dequantized first.
    native: bool

    @abstractmethod
    def refusal(self, problem: Problem) -> Refusal | None:
        """Why this backend cannot take the problem, or None if it can."""

    @abstractmethod
    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        """[rows, in] -> [rows, out] in `x`'s dtype, with `x` first rotated and quantized as `activations` says."""

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        """In plain torch, unless the backend has a kernel for it."""
        return scheme.quantize(x)

    def fake_quantize(self, x: Tensor, scheme: Scheme) -> Tensor:
        """For emulation: the quantized values, in `x`'s dtype."""
        return narrow_to(scheme.fake_quantize(x), x.dtype)

    def rotate(self, x: Tensor, rotation: int) -> Tensor:
        """The Hadamard rotation of a weight-only layer's input, in `x`'s dtype or a wider one."""
        return rotate_quickly(for_matmul(x), rotation)

    def warm_up_rows(self) -> tuple[int, ...]:
        """Once it has run with each of these counts of rows, no other count has to wait for compiling or tuning."""
        return ()

    @property
    def label(self) -> str:
        return f"{self.name} ({'native' if self.native else 'emulated'})"


def rowwise_refusal(problem: Problem, element: str) -> Refusal | None:
    """For kernels that multiply two matrices of `element` codes and scale the sums afterwards."""
    sides = problem.spec.weights, problem.spec.activations
    if not all(side and (side.element, side.scale) == (element, "fp32") and side.scales_factor_out for side in sides):
        return Refusal(Cause.FORMAT, f"needs {element} weights and activations, with a scale for each row or tensor")
    if element == "int8" and problem.in_features * 127**2 >= 2**31:
        return Refusal(Cause.LAYER, "would overflow its 32-bit sums on so many input features")
    return None


def for_matmul(x: Tensor) -> Tensor:
    """FP16 could overflow on the way, and most CPUs multiply BF16 slowly."""
    return x.float() if x.is_cpu or x.dtype == torch.float16 else x


def rescale(
    sums: Tensor, row_scales: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Turn the sums of code products into the layer's output."""
    # The weights' scales go first: they are small, while an outlier's row scale alone could overflow the sums.
    result = (sums * channel_scales.T).mul_(row_scales)
    return narrow_to(result if bias is None else result.add_(bias), dtype)


class Reference(Backend):
    """The definition of a quantized layer's result. Every other backend is checked against it."""

    name = "reference"
    native = False

    def refusal(self, problem: Problem) -> None:
        return None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x.float() if activations is None else activations.fake_quantize(x)
        return narrow_to(F.linear(inputs, weight.dequantize(), None if bias is None else bias.float()), x.dtype)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The input's id -> (key, the layers that have read it, result, a weak reference). It has one entry at most.
        self.last: dict[int, tuple[tuple[Any, ...], list[int], Any, weakref.ref[Tensor]]] = {}
        last = self.last
        self.forget = lambda dead_input: last.clear()  # The input may die in another thread.


_thread = _ThisThread()


def once(quantize: Callable[[Tensor, Scheme], T], x: Tensor, scheme: Scheme, weight: Quantized) -> T:
    """`quantize(x, scheme)`, a backend's method, once for all the layers that read `x` in a row, as Q, K and V do.

    Each thread keeps its last result, which must not be changed. Another layer may reuse it while the input is the
    same memory, at the same version, on the same stream. Tensors made in inference mode count no versions, so they
    are never shared. Compiled graphs share through common subexpression elimination instead.
    """
    # A static scheme's scale belongs to one layer.
    if is_dynamo_compiling() or type(scheme) is not Scheme or type(x) is not Tensor or x.is_inference():
        return quantize(x, scheme)
    last, reader, owner = _thread.last, weight.scales.data_ptr(), x._base
    owner = x if owner is None else owner  # Each layer makes its own two-dimensional view of the input.
    stream = None if x.is_cpu else torch.accelerator.current_stream(x.get_device())
    key = x.data_ptr(), x._version, x.shape, x.stride(), x.dtype, stream, quantize.__func__, scheme  # type: ignore[attr-defined]
    # A layer that comes again begins a new pass, so even a write that counts no version cannot outlast one.
    if (entry := last.get(id(owner))) and reader not in entry[1] and entry[0] == key:
        entry[1].append(reader)
        return entry[2]
    entry = None
    last.clear()  # First, so that two results are never held at once.
    result = quantize(x, scheme)
    last[id(owner)] = key, [reader], result, weakref.ref(owner, _thread.forget)
    return result
