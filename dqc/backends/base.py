"""What a backend is asked, and what it must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.backends.refusals import Cause, Refusal, rowwise_format_refusal
from dqc.kernels.cpu.int8_rows import rotate_quickly
from dqc.quant_methods import Quantized, QuantSpec, Scheme
from dqc.quant_methods.scheme import narrow_to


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
    refusal = rowwise_format_refusal(problem.spec, element)
    if not refusal and element == "int8" and problem.in_features * 127**2 >= 2**31:
        return Refusal(Cause.LAYER, "would overflow its 32-bit sums on so many input features")
    return refusal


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
