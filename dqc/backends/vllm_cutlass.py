"""vLLM's CUTLASS matmuls, in a process that has imported vLLM already."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Problem, once, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, triton_refusal
from dqc.backends.triton_cuda import OnePass, aligned_sixteen_bit_refusal
from dqc.quant_methods import Quantized, Scheme


class VllmCutlass(OnePass):
    name = "vllm_cutlass"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        is_int8 = problem.spec.weights.element == "int8"
        if refusal := rowwise_refusal(problem, "int8" if is_int8 else "e4m3"):
            return refusal
        if refusal := triton_refusal(problem.device, (8, 0) if is_int8 else (8, 9)):
            return refusal
        if "vllm._custom_ops" not in sys.modules or not hasattr(torch.ops._C, "cutlass_scaled_mm"):
            return Refusal(Cause.MACHINE, "needs vLLM with its kernels imported")
        if is_int8 and hardware.cuda_capability(problem.device) >= (10, 0):
            return Refusal(Cause.MACHINE, "has no INT8 kernel for this NVIDIA card")
        return aligned_sixteen_bit_refusal(problem)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from vllm._custom_ops import cutlass_scaled_mm

        assert activations is not None
        inputs, bias = once(self.quantize, x, activations, weight), None if bias is None else bias.to(x.dtype)
        return cutlass_scaled_mm(inputs.codes, weight.codes.T, inputs.scales, weight.scales, x.dtype, bias)
