"""torch's own GPU matmuls, with operands padded to their shape rules."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, rescale, rowwise_refusal
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.scheme import narrow_to


class ScaledMm(Backend):
    """FP8 tensor cores through `torch._scaled_mm`, which needs both feature counts to be multiples of 16."""

    name = "scaled_mm"
    native = True

    def refusal(self, problem: Problem) -> str | None:
        if hardware.cuda_capability(problem.device) < (8, 9):
            return "needs an NVIDIA card with FP8 (compute capability 8.9 or later)"
        return rowwise_refusal(problem, "e4m3")

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = activations.quantize(x)
        left, right = _pad(inputs.codes, 1, 16), _pad(weight.codes, 16, 16).T
        if x.dtype != torch.bfloat16:
            # cuBLAS applies row scales only to a BF16 result, which would cost FP16 and FP32 models precision.
            one = x.new_ones((), dtype=torch.float32)
            sums = torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)
            return rescale(sums[:, : weight.rows], inputs.scales, weight.scales, bias, x.dtype)
        row_scales, channel_scales = inputs.scales, weight.scales
        if not (activations.is_per_tensor and weight.scheme.is_per_tensor):
            row_scales = row_scales.expand(inputs.rows, 1).contiguous()
            channel_scales = _pad(channel_scales.expand(weight.rows, 1), 16, 1).view(1, -1)
        padded_bias = None if bias is None else _pad(bias.to(x.dtype)[:, None], 16, 1).view(-1)
        result = torch._scaled_mm(left, right, row_scales, channel_scales, padded_bias, out_dtype=x.dtype)
        return result[:, : weight.rows]


class IntMm(Backend):
    """INT8 tensor cores through `torch._int_mm`, which needs more than 16 rows and multiples of 8 features."""

    name = "int_mm"
    native = True

    def refusal(self, problem: Problem) -> str | None:
        if hardware.cuda_capability(problem.device) < (8, 0):
            return "needs an NVIDIA card of compute capability 8.0 or later"
        return rowwise_refusal(problem, "int8")

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = activations.quantize(x)
        left = _pad(inputs.codes, 1, 8)
        # A compiled graph always adds the rows, because a branch on their count would recompile.
        if torch.compiler.is_compiling() or inputs.rows <= 16:
            left = F.pad(left, (0, 0, 0, 16))
        sums = torch._int_mm(left, _pad(weight.codes, 8, 8).T)
        return rescale(sums[: inputs.rows, : weight.rows], inputs.scales, weight.scales, bias, x.dtype)


class Dequantized(Backend):
    """Any format on any accelerator: widen both sides to the compute dtype for the vendor's dense matmul."""

    name = "dequantized"
    native = False

    def refusal(self, problem: Problem) -> str | None:
        return "is for accelerators" if problem.device.type == "cpu" else None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x if activations is None else narrow_to(activations.round_trip(x), x.dtype)
        return F.linear(inputs, weight.dequantize(x.dtype), None if bias is None else bias.to(x.dtype))


def _pad(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    extra_rows, extra_columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    if extra_rows == 0 and extra_columns == 0:
        return matrix.contiguous()
    # Not every device pads FP8; the zero byte is zero in each format.
    raw = matrix.view(torch.uint8) if matrix.dtype == torch.float8_e4m3fn else matrix
    return F.pad(raw, (0, extra_columns, 0, extra_rows)).view(matrix.dtype)
