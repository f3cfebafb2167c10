"""What a backend is asked, and what it must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.quant_methods import Quantized, QuantSpec, Scheme
from dqc.quant_methods.methods import MX_BLOCK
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
    # Native: the hardware multiplies the quantized values themselves. Emulated: they are widened first.
    native: bool

    @abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why this backend cannot take the problem, or None if it can."""

    @abstractmethod
    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        """[rows, in] -> [rows, out] in `x`'s dtype, with `x` first rotated and quantized as `activations` says."""

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        """In plain torch, unless the backend has a kernel for it."""
        return scheme.quantize(x)

    @property
    def label(self) -> str:
        return f"{self.name} ({'native' if self.native else 'emulated'})"


def rowwise_refusal(problem: Problem, element: str) -> str | None:
    """For kernels that multiply two matrices of `element` codes and scale the sums afterwards."""
    if element == "int8" and problem.in_features * 127**2 >= 2**31:
        return "would overflow its 32-bit sums on so many input features"
    schemes = (problem.spec.weights, problem.spec.activations)
    if not all(scheme and scheme.element == element and scheme.scales_factor_out for scheme in schemes):
        return f"needs {element} weights and activations, with a scale for each row or tensor"
    return None


def mx_refusal(problem: Problem) -> str | None:
    schemes = (problem.spec.weights, problem.spec.activations)
    blocks = (1, MX_BLOCK, None)
    if all(
        s and s.scale.startswith("e8m0") and (s.block_rows, s.block_columns, s.outer_block) == blocks for s in schemes
    ):
        return None
    return "needs MX weights and activations, with single scales"


def is_nvfp4(problem: Problem) -> bool:
    schemes = (problem.spec.weights, problem.spec.activations)
    return all(
        s and (s.element, s.scale[:4], s.block_columns) == ("e2m1", "e4m3", 16) and s.outer_block in ((0, 0), (1, 0))
        for s in schemes
    )


def rescale(
    sums: Tensor, row_scales: Tensor, channel_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Turn the sums of code products into the layer's output."""
    # The weights' scales go first: they are small, while an outlier's row scale alone could overflow the sums.
    result = (sums * channel_scales.T).mul_(row_scales)
    return narrow_to(result if bias is None else result.add_(bias), dtype)
