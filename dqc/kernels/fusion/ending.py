"""What a fused kernel does with the rows that it has computed: the work of the operator that it replaces."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dqc.kernels.gpu import quantize_launch
from dqc.kernels.swizzle import unswizzle
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.scheme import StaticScheme, narrow_to

Result = Literal["codes", "swizzled", "values"]


@dataclass(frozen=True)
class Ending:
    result: Result
    # Of the rows, and of a result that is values.
    dtype: torch.dtype
    # Of the Hadamard rotation.
    group: int
    # None: the rows are only rotated. A static scheme's scale is an argument of each call.
    scheme: Scheme | None = None
    is_static: bool = False

    def constants(self) -> dict[str, Any]:
        assert self.scheme is not None
        constants = quantize_launch.format_constants(self.scheme, self.is_static)
        return constants | {"GROUP": self.group, "SWIZZLED": self.result == "swizzled"}

    def empty(self, rows: int, columns: int, device: torch.device, tensor_scale: Tensor | None) -> list[Tensor]:
        if self.result == "values":
            return [torch.empty(rows, columns, dtype=self.dtype, device=device)]
        scheme = self._scheme_with(tensor_scale)
        return quantize_launch.empty_results(scheme, rows, columns, device, self.result == "swizzled")

    def unfused(self, x: Tensor, tensor_scale: Tensor | None) -> list[Tensor]:
        if self.scheme is None:
            return [quantize_launch.rotate(x, self.group)]
        scheme = self._scheme_with(tensor_scale)
        if self.result == "values":
            return [quantize_launch.fake_quantize(x, scheme)]
        if self.result == "swizzled":
            return quantize_launch.quantize_swizzled(x, scheme)
        return quantize_launch.tensors_of(quantize_launch.quantize(x, scheme))

    def twin(self, x: Tensor, tensor_scale: Tensor | None) -> Tensor:
        """In plain torch, the values that the results should stand for."""
        values = rotate(x, self.group) if self.scheme is None else self._scheme_with(tensor_scale).fake_quantize(x)
        return narrow_to(values, self.dtype).float() if self.result == "values" else values

    def values_of(self, results: list[Tensor], columns: int, tensor_scale: Tensor | None) -> Tensor:
        if self.result == "values":
            return results[0].float()
        scheme = quantize_launch.stored_scheme(self._scheme_with(tensor_scale))
        codes, scales, *outer_scales = results
        if self.result == "swizzled":
            plain = scheme.empty(len(codes), columns, "meta").scales
            scales = unswizzle(scales, len(codes), plain.shape[1]).view(plain.dtype)
        return Quantized(scheme, codes, scales, columns, *outer_scales).dequantize()

    def _scheme_with(self, tensor_scale: Tensor | None) -> Scheme:
        assert self.scheme is not None
        return StaticScheme(*astuple(self.scheme), tensor_scale) if self.is_static else self.scheme  # type: ignore[call-arg]
