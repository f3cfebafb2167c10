"""Backends on dqc's Triton kernels. Triton is imported when one of them first runs."""

from __future__ import annotations

from importlib.util import find_spec

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, mx_refusal, rowwise_refusal
from dqc.backends.hardware import card_refusal
from dqc.backends.torch_cuda import BlockScaledMm, ScaledMm
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.scheme import narrow_to


def triton_refusal(problem: Problem, capability: tuple[int, int]) -> str | None:
    if refusal := card_refusal(problem.device, capability):
        return refusal
    return None if find_spec("triton") else "needs Triton: pip install triton"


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


class TritonScaledMm(OnePass, ScaledMm):
    """torch's FP8 matmul after the one-pass quantizer, without which eager FP8 is slower than BF16."""

    name = "triton_scaled_mm"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or triton_refusal(problem, (8, 9))


class TritonBlockScaledMm(OnePass, BlockScaledMm):
    name = "triton_block_scaled_mm"

    def refusal(self, problem: Problem) -> str | None:
        return super().refusal(problem) or triton_refusal(problem, (10, 0))


class TritonInt8(OnePass):
    name = "triton_int8"
    native = True

    def refusal(self, problem: Problem) -> str | None:
        return rowwise_refusal(problem, "int8") or triton_refusal(problem, (8, 0))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.scaled_matmul import triton_scaled_matmul

        assert activations is not None
        inputs = self.quantize(x, activations)
        return triton_scaled_matmul(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


class TritonFp8(TritonInt8):
    name = "triton_fp8"

    def refusal(self, problem: Problem) -> str | None:
        return rowwise_refusal(problem, "e4m3") or triton_refusal(problem, (8, 9))


class TritonMx(OnePass):
    name = "triton_mx"
    native = True

    def refusal(self, problem: Problem) -> str | None:
        spec = problem.spec
        is_mixed = spec.activations is not None and spec.activations.element != spec.weights.element
        if is_mixed and hardware.cuda_capability(problem.device) >= (12, 0):
            return "needs one element format on both sides on this card, where Triton would widen a mix to BF16"
        return mx_refusal(problem) or triton_refusal(problem, (10, 0))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.mx_matmul import triton_mx_matmul

        assert activations is not None
        inputs = self.quantize(x, activations)
        return triton_mx_matmul(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


class TritonUnpacking(Backend):
    name = "triton_unpacking"
    native = False

    def refusal(self, problem: Problem) -> str | None:
        if problem.dtype not in (torch.bfloat16, torch.float16):
            return "needs BF16 or FP16 inputs"
        if (width := problem.spec.weights.block_columns) & (width - 1):
            return "needs blocks whose width is a power of two"
        return triton_refusal(problem, (8, 0))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu import quantize
        from dqc.kernels.gpu.unpacking_matmul import triton_unpacking_matmul

        if activations is not None:
            has_kernel = _has_kernel(x, activations)
            x = (
                quantize.fake_quantize(x, activations)
                if has_kernel
                else narrow_to(activations.fake_quantize(x), x.dtype)
            )
        blocks = weight.scheme.block_rows, weight.scheme.block_columns
        return triton_unpacking_matmul(x, weight.codes, weight.single_scales, bias, *blocks)
