"""Backends on dqc's Triton kernels. Triton is imported when one of them first runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, once, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, block_fp8_refusal, format_refusal, mx_refusal, triton_refusal
from dqc.backends.torch_cuda import BlockFp8Mm, BlockScaledMm, ScaledMm, Tiled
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

    def refusal(self, problem: Problem) -> Refusal | None:
        """For one that leaves the matmul to the backend that it also inherits from."""
        return super().refusal(problem) or triton_refusal(problem.device, (8, 0))  # type: ignore[safe-super]

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        if not torch.compiler.is_compiling():
            return _one_pass().quantize(x, scheme)
        from dqc.kernels.gpu import quantize

        return quantize.traced_quantize(x, scheme) if _compiles_to_kernel(x, scheme) else scheme.quantize(x)

    def fake_quantize(self, x: Tensor, scheme: Scheme) -> Tensor:
        if not torch.compiler.is_compiling():
            return _one_pass().fake_quantize(x, scheme)
        from dqc.kernels.gpu import quantize

        run = quantize.traced_fake_quantize if _compiles_to_kernel(x, scheme) else super().fake_quantize
        return run(x, scheme)

    def rotate(self, x: Tensor, rotation: int) -> Tensor:
        from dqc.kernels.gpu import quantize

        return quantize.triton_rotate(x, rotation)

    def warm_up_rows(self) -> tuple[int, ...]:
        from dqc.kernels.gpu import tiling

        return (1, *tiling.SIZE_CLASSES)


@cache
def _one_pass() -> Any:
    """An import statement in each call would cost a microsecond."""
    return import_module("dqc.kernels.gpu.quantize")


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


class TritonBlockScaledMm(OnePass, BlockScaledMm):
    name = "triton_block_scaled_mm"

    def quantize_to_tiles(self, x: Tensor, scheme: Scheme) -> Tiled:
        if not torch.compiler.is_compiling():
            return Tiled(*_one_pass().quantize_swizzled(x, scheme))
        from dqc.kernels.gpu import quantize

        # Fused or not: Inductor would split the twin into several kernels, and swizzle in one more.
        return Tiled(*quantize.traced_quantize_swizzled(x, scheme))


class TritonBlockFp8Mm(OnePass, BlockFp8Mm):
    name = "triton_block_fp8_mm"


@dataclass(eq=False)
class OwnMatmul(OnePass):
    """Both sides quantized, and multiplied by one of dqc's kernels."""

    name: str
    # Its launcher's name. Each takes both sides' codes and scales, the bias, and the output's dtype.
    launcher: str
    obstacle: Callable[[Problem], Refusal | None]
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        return self.obstacle(problem)

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        if self.launcher.startswith("gluon"):  # Apart, since not every Triton can import it.
            from dqc.kernels.gpu import overlapped_matmul as kernels
        else:
            from dqc.kernels.gpu import scaled_matmul as kernels  # type: ignore[no-redef]

        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        return getattr(kernels, self.launcher)(inputs.codes, inputs.scales, weight.codes, weight.scales, bias, x.dtype)


def _plain(element: str, least: tuple[int, int], problem: Problem) -> Refusal | None:
    return rowwise_refusal(problem, element) or triton_refusal(problem.device, least)


def _persistent(element: str, problem: Problem) -> Refusal | None:
    refusal = rowwise_refusal(problem, element) or triton_refusal(problem.device, (9, 0), only=True)
    return refusal or aligned_sixteen_bit_refusal(problem)


def _overlapped(problem: Problem) -> Refusal | None:
    if refusal := _persistent("int8", problem):
        return refusal
    # Gluon is experimental, and changes from one release to the next.
    is_known = str(hardware.triton_version()).startswith(("3.6.", "3.7.", "3.8."))
    return None if is_known else Refusal(Cause.MACHINE, "needs the Gluon of Triton 3.6 to 3.8")


def _block_fp8(problem: Problem) -> Refusal | None:
    return block_fp8_refusal(problem.spec) or triton_refusal(problem.device, (8, 9))


def _mx(problem: Problem) -> Refusal | None:
    spec = problem.spec
    if refusal := mx_refusal(spec) or triton_refusal(problem.device, (10, 0)):
        return refusal
    is_mixed = spec.activations is not None and spec.activations.element != spec.weights.element
    if is_mixed and hardware.cuda_capability(problem.device) >= (12, 0):
        return Refusal(Cause.MACHINE, "needs one element format on this card, where a mix would run in BF16")
    return None


TRITON_INT8 = OwnMatmul("triton_int8", "triton_scaled_matmul", partial(_plain, "int8", (8, 0)))
TRITON_FP8 = OwnMatmul("triton_fp8", "triton_scaled_matmul", partial(_plain, "e4m3", (8, 9)))
PERSISTENT_INT8 = OwnMatmul("persistent_int8", "triton_persistent_matmul", partial(_persistent, "int8"))
PERSISTENT_FP8 = OwnMatmul("persistent_fp8", "triton_persistent_matmul", partial(_persistent, "e4m3"))
OVERLAPPED_INT8 = OwnMatmul("overlapped_int8", "gluon_overlapped_matmul", _overlapped)
TRITON_BLOCK_FP8 = OwnMatmul("triton_block_fp8", "triton_block_matmul", _block_fp8)
TRITON_MX = OwnMatmul("triton_mx", "triton_mx_matmul", _mx)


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
