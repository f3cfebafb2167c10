"""FP8 in blocks of 128 through cuBLAS, which has that kernel for sm90 alone."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends.base import Backend, Problem
from dqc.backends.refusals import Cause, Refusal, block_fp8_refusal, card_refusal
from dqc.backends.sharing import once
from dqc.backends.torch_cuda import pad
from dqc.kernels.operator import operator
from dqc.quant_methods import Quantized, Scheme

BLOCK = 128
LEAST_CUDA = (12, 9)


class BlockFp8Mm(Backend):
    name = "block_fp8_mm"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        if refusal := block_fp8_refusal(problem.spec) or card_refusal(problem.device, (9, 0), only=True):
            return refusal
        if tuple(map(int, (torch.version.cuda or "0").split("."))) < LEAST_CUDA:
            return Refusal(Cause.MACHINE, "needs a torch built for CUDA {}.{} or later".format(*LEAST_CUDA))
        if problem.dtype != torch.bfloat16 or problem.in_features % BLOCK or problem.out_features % BLOCK:
            return Refusal(Cause.LAYER, f"needs BF16, and feature counts that are multiples of {BLOCK}")
        return None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        result = block_fp8_mm(inputs.codes, inputs.scales, weight.codes, weight.scales)
        return result if bias is None else result.add_(bias)


@operator(lambda left, left_scales, right, _: left.new_empty(left.shape[0], right.shape[0], dtype=torch.bfloat16))
def block_fp8_mm(left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor) -> Tensor:
    """Opaque to the compiler, which would make a graph for each remainder of the rows."""
    # cuBLAS reads both sides' scales column by column, and each column must start on 16 bytes.
    row_scales = F.pad(left_scales.T, (0, -len(left) % 4)).reshape(-1).view(left_scales.shape[1], -1).T
    scales = row_scales, F.ScalingType.BlockWise1x128, pad(right_scales, 1, 4).T, F.ScalingType.BlockWise128x128
    return F.scaled_mm(pad(left, 4, 1), right.contiguous().T, *scales, output_dtype=torch.bfloat16)[: len(left)]
