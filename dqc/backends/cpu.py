"""CPU backends. None keeps a second copy of a weight."""

from __future__ import annotations

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, once, rescale, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, format_refusal
from dqc.kernels.cpu import launchers, library
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.scheme import narrow_to

# Weights that the plain-torch backend dequantizes at a time: few enough to be multiplied while still in cache.
TILE_VALUES = 1 << 20
TILE_ROW_MULTIPLE = 128


class _CpuInt8(Backend):
    native = True

    def sums(self, inputs: Tensor, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        if launchers.covers(scheme) and (scheme.rotation or not torch.compiler.is_compiling()):
            return Quantized(scheme, *launchers.quantize_int8_rows(x, scheme.rotation), x.shape[1])
        return scheme.quantize(x)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        if torch.compiler.is_compiling() or not (activations.block_rows == 1 and launchers.covers(weight.scheme)):
            return rescale(self.sums(inputs.codes, weight.codes), inputs.scales, weight.scales, bias, x.dtype)
        return narrow_to(self.rescaled_sums(inputs, weight, bias), x.dtype)

    def rescaled_sums(self, inputs: Quantized, weight: Quantized, bias: Tensor | None) -> Tensor:
        return launchers.rescale_in_place(self.sums(inputs.codes, weight.codes), inputs.scales, weight.scales, bias)


class CpuVnni(_CpuInt8):
    """oneDNN's INT8 matmul, on the weight as it is stored."""

    name = "cpu_vnni"

    def refusal(self, problem: Problem) -> Refusal | None:
        if refusal := rowwise_refusal(problem, "int8") or _device_refusal(problem):
            return refusal
        if not hardware.cpu_has_int8_dot():
            return Refusal(Cause.MACHINE, "needs a CPU with VNNI or AMX, without which oneDNN's INT8 sums saturate")
        return Refusal(Cause.LAYER, "needs more than one input feature") if problem.in_features == 1 else None

    def sums(self, inputs: Tensor, codes: Tensor) -> Tensor:
        return torch._int_mm(inputs, codes.T)


class CpuInt16(_CpuInt8):
    """INT8 products on 16-bit instructions, which are exact on any AVX2 CPU."""

    name = "cpu_int16"

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "int8") or _kernel_refusal(problem)

    def sums(self, inputs: Tensor, codes: Tensor) -> Tensor:
        return launchers.cpu_int8_matmul(inputs, codes)

    def rescaled_sums(self, inputs: Quantized, weight: Quantized, bias: Tensor | None) -> Tensor:
        return launchers.cpu_int8_linear(inputs.codes, inputs.scales, weight.codes, weight.scales, bias)


class CpuFloat(Backend):
    """INT8, FP8 or FP4 weights, dequantized to FP32 inside the matmul."""

    name = "cpu_float"
    native = False

    def refusal(self, problem: Problem) -> Refusal | None:
        if problem.spec.weights.block_columns % launchers.BLOCK_MULTIPLE:
            return Refusal(Cause.FORMAT, f"needs blocks whose width is a multiple of {launchers.BLOCK_MULTIPLE}")
        return format_refusal(problem.spec.weights, launchers.KNOWN_ELEMENTS) or _kernel_refusal(problem)

    def fake_quantize_to_fp32(self, x: Tensor, scheme: Scheme) -> Tensor:
        return scheme.fake_quantize(x)

    def product(self, inputs: Tensor, weight: Quantized) -> Tensor:
        blocks = weight.scheme.block_rows, weight.scheme.block_columns
        return launchers.cpu_float_matmul(inputs, weight.codes, weight.scheme.element, weight.single_scales, *blocks)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x if activations is None else once(self.fake_quantize_to_fp32, x, activations, weight)
        result = self.product(launchers.as_fp32(inputs), weight)
        return narrow_to(result if bias is None else result.add_(bias), x.dtype)


class CpuTorch(CpuFloat):
    """Any format, in plain torch. It also serves other processors and for machines without a compiler."""

    name = "cpu_torch"

    def refusal(self, problem: Problem) -> Refusal | None:
        return _device_refusal(problem)

    def product(self, inputs: Tensor, weight: Quantized) -> Tensor:
        if torch.compiler.is_compiling():  # The loop would be unrolled, and Inductor dequantizes in one pass anyway.
            return inputs @ weight.dequantize().T
        step = max(TILE_VALUES // (weight.columns * TILE_ROW_MULTIPLE), 1) * TILE_ROW_MULTIPLE
        result = inputs.new_empty(len(inputs), weight.rows)
        for start in range(0, weight.rows, step):
            tile = weight.row_slice(start, start + step).dequantize()
            result[:, start : start + step].addmm_(inputs, tile.T, beta=0)
        return result


def _kernel_refusal(problem: Problem) -> Refusal | None:
    if refusal := _device_refusal(problem):
        return refusal
    return Refusal(Cause.MACHINE, obstacle) if (obstacle := library.obstacle()) else None


def _device_refusal(problem: Problem) -> Refusal | None:
    return None if problem.device.type == "cpu" else Refusal(Cause.DEVICE, "needs a CPU")
