"""Backends on dqc's Triton kernels. Triton is imported when one of them first runs."""

from __future__ import annotations

from importlib.util import find_spec

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, card_refusal, format_refusal, mx_refusal
from dqc.backends.sharing import once
from dqc.backends.torch_cuda import BlockScaledMm, ScaledMm
from dqc.quant_methods import Quantized, Scheme


def triton_refusal(problem: Problem, capability: tuple[int, int]) -> Refusal | None:
    if refusal := card_refusal(problem.device, capability):
        return refusal
    return None if find_spec("triton") else Refusal(Cause.MACHINE, "needs Triton: pip install triton")


def sixteen_bit_refusal(problem: Problem) -> Refusal | None:
    return None if problem.dtype in (torch.bfloat16, torch.float16) else Refusal(Cause.LAYER, "needs BF16 or FP16")


def _has_kernel(x: Tensor, scheme: Scheme) -> bool:
    """Under the compiler the torch twin is better, since Inductor fuses it into whatever made `x`.

    Not so with a rotation, whose stages Inductor would each write to memory.
    """
    from dqc.kernels.gpu import quantize

    return (scheme.rotation > 0 or not torch.compiler.is_compiling()) and quantize.covers(scheme, x.shape[1])


class OnePass(Backend):
    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        from dqc.kernels.gpu import quantize

        return quantize.quantize(x, scheme) if _has_kernel(x, scheme) else scheme.quantize(x)

    def fake_quantize(self, x: Tensor, scheme: Scheme) -> Tensor:
        from dqc.kernels.gpu import quantize

        return quantize.fake_quantize(x, scheme) if _has_kernel(x, scheme) else super().fake_quantize(x, scheme)


class TritonScaledMm(OnePass, ScaledMm):
    """torch's FP8 matmul after the one-pass quantizer, without which eager FP8 is slower than BF16."""

    name = "triton_scaled_mm"

    def refusal(self, problem: Problem) -> Refusal | None:
        return super().refusal(problem) or triton_refusal(problem, (8, 9))


class TritonBlockScaledMm(OnePass, BlockScaledMm):
    name = "triton_block_scaled_mm"

    def refusal(self, problem: Problem) -> Refusal | None:
        return super().refusal(problem) or triton_refusal(problem, (10, 0))


class TritonInt8(OnePass):
    name = "triton_int8"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "int8") or triton_refusal(problem, (8, 0))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.scaled_matmul import triton_scaled_matmul

        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        return triton_scaled_matmul(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


class TritonFp8(TritonInt8):
    name = "triton_fp8"

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "e4m3") or triton_refusal(problem, (8, 9))


class TritonMx(OnePass):
    name = "triton_mx"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        spec = problem.spec
        if refusal := mx_refusal(spec) or triton_refusal(problem, (10, 0)):
            return refusal
        is_mixed = spec.activations is not None and spec.activations.element != spec.weights.element
        if is_mixed and hardware.cuda_capability(problem.device) >= (12, 0):
            return Refusal(Cause.MACHINE, "needs one element format on this card, where a mix would run in BF16")
        return None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.mx_matmul import triton_mx_matmul

        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        return triton_mx_matmul(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


class TritonUnpacking(OnePass):
    name = "triton_unpacking"
    native = False

    def refusal(self, problem: Problem) -> Refusal | None:
        weights = problem.spec.weights
        if weights.block_columns & (weights.block_columns - 1):
            return Refusal(Cause.FORMAT, "needs blocks whose width is a power of two")
        if refusal := format_refusal(weights) or triton_refusal(problem, (8, 0)):
            return refusal
        return sixteen_bit_refusal(problem)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.unpacking_matmul import triton_unpacking_matmul

        x = x if activations is None else once(self.fake_quantize, x, activations, weight)
        blocks = weight.scheme.block_rows, weight.scheme.block_columns
        return triton_unpacking_matmul(x, weight.codes, weight.single_scales, bias, *blocks)
