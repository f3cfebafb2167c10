"""Backends on dqc's Triton kernels. Triton is imported when one of them first runs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, block_fp8_refusal, format_refusal, mx_refusal, triton_refusal
from dqc.backends.scale_tiles import Tiled
from dqc.backends.sharing import once
from dqc.backends.torch_block_fp8 import BlockFp8Mm
from dqc.backends.torch_cuda import BlockScaledMm, ScaledMm
from dqc.kernels.fusion.rewrite import will_fuse
from dqc.quant_methods import Quantized, Scheme


def sixteen_bit_refusal(problem: Problem) -> Refusal | None:
    return None if problem.dtype in (torch.bfloat16, torch.float16) else Refusal(Cause.LAYER, "needs BF16 or FP16")


def aligned_sixteen_bit_refusal(problem: Problem) -> Refusal | None:
    """For kernels that read through TMA, where each row must start on 16 bytes."""
    if problem.in_features % 16 or problem.out_features % 16:
        return Refusal(Cause.LAYER, "needs feature counts that are multiples of 16")
    return sixteen_bit_refusal(problem)


class OnePass(Backend):
    """It quantizes its inputs with one kernel."""

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        if not torch.compiler.is_compiling():
            return _one_pass().quantize(x, scheme)
        from dqc.kernels.gpu import quantize

        return quantize.quantize(x, scheme) if _compiles_to_kernel(x, scheme) else scheme.quantize(x)

    def fake_quantize(self, x: Tensor, scheme: Scheme) -> Tensor:
        if not torch.compiler.is_compiling():
            return _one_pass().fake_quantize(x, scheme)
        from dqc.kernels.gpu import quantize

        return quantize.fake_quantize(x, scheme) if _compiles_to_kernel(x, scheme) else super().fake_quantize(x, scheme)

    def rotate(self, x: Tensor, rotation: int) -> Tensor:
        from dqc.kernels.gpu import quantize

        return quantize.triton_rotate(x, rotation)

    def warm_up_rows(self) -> tuple[int, ...]:
        from dqc.kernels.gpu import tiling

        return (1, *tiling.SIZE_CLASSES)


@cache
def _one_pass() -> Any:
    """An import statement in each call would cost a microsecond."""
    return import_module("dqc.kernels.gpu.quantize_launch")


def _compiles_to_kernel(x: Tensor, scheme: Scheme) -> bool:
    """Under the compiler the torch twin is better, since Inductor fuses it into whatever made `x`.

    Not so with a rotation, whose stages Inductor would each write to memory, nor where dqc does the fusing.
    """
    from dqc.kernels.gpu import quantize

    return (scheme.rotation > 0 or will_fuse(scheme)) and quantize.covers(scheme, x.shape[1])


class TritonScaledMm(OnePass, ScaledMm):
    """torch's FP8 matmul at its fastest, after the one-pass quantizer, without which eager FP8 is slower than BF16."""

    name = "triton_scaled_mm"
    fast_accumulation = True
    row_scaled = (torch.bfloat16, torch.float16, *([torch.float32] if torch.__version__ >= "2.14" else []))

    def refusal(self, problem: Problem) -> Refusal | None:
        return super().refusal(problem) or triton_refusal(problem.device, (8, 9))


class TritonBlockScaledMm(OnePass, BlockScaledMm):
    name = "triton_block_scaled_mm"

    def refusal(self, problem: Problem) -> Refusal | None:
        return super().refusal(problem) or triton_refusal(problem.device, (10, 0))

    def quantize_to_tiles(self, x: Tensor, scheme: Scheme) -> Tiled:
        if not torch.compiler.is_compiling():
            return Tiled(*_one_pass().quantize_swizzled(x, scheme))
        from dqc.kernels.gpu import quantize

        # Fused or not: Inductor would split the twin into several kernels, and swizzle in one more.
        return Tiled(*quantize.quantize_swizzled(x, scheme))


class TritonBlockFp8Mm(OnePass, BlockFp8Mm):
    name = "triton_block_fp8_mm"

    def refusal(self, problem: Problem) -> Refusal | None:
        return super().refusal(problem) or triton_refusal(problem.device, (9, 0))


class _OwnMatmul(OnePass):
    """Both sides quantized, and multiplied by one of dqc's kernels."""

    native = True

    @abstractmethod
    def matmul(self) -> Callable[..., Tensor]:
        """It takes each side's codes and scales, the bias, and the output's dtype."""

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        return self.matmul()(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


class TritonInt8(_OwnMatmul):
    name = "triton_int8"

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "int8") or triton_refusal(problem.device, (8, 0))

    def matmul(self) -> Callable[..., Tensor]:
        from dqc.kernels.gpu import scaled_matmul

        return scaled_matmul.triton_scaled_matmul


class TritonFp8(TritonInt8):
    name = "triton_fp8"

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "e4m3") or triton_refusal(problem.device, (8, 9))


class PersistentInt8(_OwnMatmul):
    name, element = "persistent_int8", "int8"

    def refusal(self, problem: Problem) -> Refusal | None:
        if refusal := rowwise_refusal(problem, self.element) or triton_refusal(problem.device, (9, 0), only=True):
            return refusal
        return aligned_sixteen_bit_refusal(problem)

    def matmul(self) -> Callable[..., Tensor]:
        from dqc.kernels.gpu import persistent_matmul

        return persistent_matmul.triton_persistent_matmul


class PersistentFp8(PersistentInt8):
    name, element = "persistent_fp8", "e4m3"


class OverlappedInt8(PersistentInt8):
    name = "overlapped_int8"

    def refusal(self, problem: Problem) -> Refusal | None:
        if refusal := super().refusal(problem):
            return refusal
        # Gluon is experimental, and changes from one release to the next.
        if not str(hardware.triton_version()).startswith(("3.6.", "3.7.", "3.8.")):
            return Refusal(Cause.MACHINE, "needs the Gluon of Triton 3.6 to 3.8")
        return None

    def matmul(self) -> Callable[..., Tensor]:
        from dqc.kernels.gpu import overlapped_matmul

        return overlapped_matmul.gluon_overlapped_matmul


class TritonBlockFp8(_OwnMatmul):
    name = "triton_block_fp8"

    def refusal(self, problem: Problem) -> Refusal | None:
        return block_fp8_refusal(problem.spec) or triton_refusal(problem.device, (8, 9))

    def matmul(self) -> Callable[..., Tensor]:
        from dqc.kernels.gpu import block_matmul

        return block_matmul.triton_block_matmul


class TritonMx(_OwnMatmul):
    name = "triton_mx"

    def refusal(self, problem: Problem) -> Refusal | None:
        spec = problem.spec
        if refusal := mx_refusal(spec) or triton_refusal(problem.device, (10, 0)):
            return refusal
        is_mixed = spec.activations is not None and spec.activations.element != spec.weights.element
        if is_mixed and hardware.cuda_capability(problem.device) >= (12, 0):
            return Refusal(Cause.MACHINE, "needs one element format on this card, where a mix would run in BF16")
        return None

    def matmul(self) -> Callable[..., Tensor]:
        from dqc.kernels.gpu import mx_matmul

        return mx_matmul.triton_mx_matmul


class TritonUnpacking(OnePass):
    name = "triton_unpacking"
    native = False

    def refusal(self, problem: Problem) -> Refusal | None:
        weights = problem.spec.weights
        if weights.block_columns & (weights.block_columns - 1):
            return Refusal(Cause.FORMAT, "needs blocks whose width is a power of two")
        if refusal := format_refusal(weights) or triton_refusal(problem.device, (8, 0)):
            return refusal
        return sixteen_bit_refusal(problem)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu import unpacking_matmul

        x = x if activations is None else once(self.fake_quantize, x, activations, weight)
        blocks = weight.scheme.block_rows, weight.scheme.block_columns
        return unpacking_matmul.triton_unpacking_matmul(x, weight.codes, weight.single_scales, bias, *blocks)
