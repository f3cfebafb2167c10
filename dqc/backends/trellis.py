"""Backends for trellis-coded weights: each decodes the weight to INT8, and hands it to a backend for INT8."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dqc.backends import cpu, torch_cuda, triton_cuda, vllm_cutlass
from dqc.backends.base import Backend, Problem
from dqc.backends.refusals import Cause, Refusal
from dqc.backends.sharing import once
from dqc.backends.trellis_kernels import decode_for_one_matmul, obstacle
from dqc.quant_methods import Quantized, Scheme


class Decoding(Backend):
    def __init__(self, int8_backend: Backend) -> None:
        self.int8_backend = int8_backend
        self.name, self.native = f"trellis_{int8_backend.name}", int8_backend.native

    def refusal(self, problem: Problem) -> Refusal | None:
        spec = problem.spec
        if spec.weights.trellis is None:
            return Refusal(Cause.FORMAT, "needs trellis-coded weights")
        decoded = replace(problem, spec=replace(spec, weights=spec.weights.decoded))
        return self.int8_backend.refusal(decoded) or self.decoder_refusal(problem.device)

    def decoder_refusal(self, device: torch.device) -> Refusal | None:
        return Refusal(Cause.MACHINE, why) if (why := obstacle(device)) else None

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        return self.int8_backend.quantize(x, scheme)

    def rotate(self, x: Tensor, rotation: int) -> Tensor:
        return self.int8_backend.rotate(x, rotation)

    def warm_up_rows(self) -> tuple[int, ...]:
        return self.int8_backend.warm_up_rows()

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert weight.scheme.trellis is not None
        values = decode_for_one_matmul(weight.scheme.trellis, weight)
        decoded = Quantized(weight.scheme.decoded, values, weight.scales, weight.columns)
        return self.int8_backend.linear(x, activations, decoded, bias)


class PlainDecoding(Decoding):
    """Where dqc's decoder cannot run. Plain torch decodes the weight for each call, which outweighs the matmul."""

    def __init__(self, int8_backend: Backend) -> None:
        self.int8_backend = int8_backend
        self.name, self.native = f"trellis_plain_{int8_backend.name}", False

    def decoder_refusal(self, device: torch.device) -> Refusal | None:
        return None if obstacle(device) else Refusal(Cause.DEVICE, "is for machines without dqc's decoding kernel")


class TritonDecoding(Decoding):
    """For a few rows, it decodes inside the matmul instead."""

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.trellis import covers
        from dqc.kernels.gpu.trellis_matmul import FEW_ROWS, triton_trellis_matmul

        if not (covers(weight.columns) and guard_or_false(x.shape[0] <= FEW_ROWS)):
            return super().linear(x, activations, weight, bias)
        code = weight.scheme.trellis
        assert code is not None
        inputs = activations and once(self.int8_backend.quantize, x, activations, weight)
        codes, scales = (inputs.codes, inputs.scales) if inputs else (x, None)
        levels = code.levels(x.device)
        return triton_trellis_matmul(codes, scales, weight.codes, weight.scales, levels, bias, code.bits, x.dtype)


# In the order that they are expected to win.
BACKENDS = (
    Decoding(vllm_cutlass.VllmCutlass()),
    TritonDecoding(triton_cuda.TritonInt8()),
    TritonDecoding(triton_cuda.OverlappedInt8()),
    TritonDecoding(triton_cuda.PersistentInt8()),
    Decoding(torch_cuda.IntMm()),
    TritonDecoding(triton_cuda.TritonUnpacking()),
    Decoding(cpu.CpuVnni()),
    Decoding(cpu.CpuInt16()),
    Decoding(cpu.CpuFloat()),
    PlainDecoding(torch_cuda.IntMm()),
    PlainDecoding(cpu.CpuVnni()),
)
