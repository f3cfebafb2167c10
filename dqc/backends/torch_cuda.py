"""torch's own GPU matmuls, with operands padded to their shape rules."""

from __future__ import annotations

import platform
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import hardware
from dqc.backends.base import Backend, Problem, once, rescale, rowwise_refusal
from dqc.backends.refusals import Cause, Refusal, block_fp8_refusal, card_refusal, is_nvfp4, mx_refusal
from dqc.kernels.operator import operator
from dqc.kernels.swizzle import empty_tiles, swizzle
from dqc.quant_methods import Quantized, Scheme

_IS_WINDOWS = platform.system() == "Windows"
# On sm89, the row-wise `_scaled_mm` of these releases runs on the default stream, and so races with any other.
_HAS_STREAM_FAULT = torch.__version__ < "2.12"

BLOCK = 128
LEAST_CUDA = (12, 9)


class Tiled(NamedTuple):
    """An operand of cuBLAS's block-scaled matmuls, whose scales lie in swizzled tiles."""

    codes: Tensor
    tiles: Tensor
    outer_scales: Tensor | None = None


@operator(lambda scales: empty_tiles(scales.shape[0], scales.shape[1], scales.device))
def swizzle_any_rows(scales: Tensor) -> Tensor:
    """Opaque to the compiler, which would make a second graph for one tile of rows, and on torch 2.11 none."""
    return swizzle(scales)


class ScaledMm(Backend):
    """FP8 tensor cores through `torch._scaled_mm`, which needs both feature counts to be multiples of 16."""

    name = "scaled_mm"
    native = True
    # Fast accumulation leaves the sums in the tensor cores, which keep 14 bits of them. That adds about 0.2% of error.
    fast_accumulation = False
    # The outputs for which torch applies row scales itself. For others the sums take a pass of their own.
    row_scaled: tuple[torch.dtype, ...] = (torch.bfloat16,)

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "e4m3") or card_refusal(problem.device, (8, 9))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs, dtype = once(self.quantize, x, activations, weight), x.dtype
        left, right = inputs.codes, weight.codes
        channels, depth = right.shape
        if channels % 16 or depth % 16 or not right.is_contiguous():
            left, right = pad(left, 1, 16), pad(right, 16, 16)
        options: dict[str, Any] = {"use_fast_accum": True} if self.fast_accumulation else {}
        has_vectors = bool(activations.block_rows or weight.scheme.block_rows)
        if dtype not in self.row_scaled or (has_vectors and not _can_scale_rows(x.device)):
            one = x.new_ones((), dtype=torch.float32)
            sums = torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.float32, **options)
            return rescale(sums[:, :channels], inputs.scales, weight.scales, bias, dtype)
        row_scales, channel_scales = inputs.scales, weight.scales
        if has_vectors:  # torch takes two single scales, or two vectors.
            row_scales = row_scales if activations.block_rows else row_scales.expand(inputs.rows, 1).contiguous()
            channel_scales = channel_scales if weight.scheme.block_rows else channel_scales.expand(channels, 1)
            channel_scales = (pad(channel_scales, 16, 1) if channels % 16 else channel_scales.contiguous()).t()
        fused_bias = _bias_to_fuse(bias, x, channels)
        result = torch._scaled_mm(left, right.t(), row_scales, channel_scales, fused_bias, out_dtype=dtype, **options)
        result = result[:, :channels] if channels % 16 else result
        return result.add_(bias) if bias is not None and fused_bias is None else result


@torch.compiler.assume_constant_result
def _can_scale_rows(device: torch.device) -> bool:
    """Whether `_scaled_mm` can be given a scale for each row. If not, the sums take a pass of their own."""
    if _HAS_STREAM_FAULT and hardware.cuda_capability(device) == (8, 9):
        return False
    return not _IS_WINDOWS or _has_row_wise_kernel(device)


@cache
def _has_row_wise_kernel(device: torch.device) -> bool:
    """torch's Windows builds leave their own out, but on some cards cuBLAS has one."""
    codes = torch.zeros(16, 16, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    scales = torch.ones(16, 1, dtype=torch.float32, device=device)
    try:
        torch._scaled_mm(codes, codes.t(), scales, scales.t(), out_dtype=torch.bfloat16)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _bias_to_fuse(bias: Tensor | None, x: Tensor, channels: int) -> Tensor | None:
    if x.dtype == torch.float32:  # torch takes no bias for an FP32 output.
        return None
    if bias is None:  # Its CUTLASS kernel has taken the output's type from the bias, and BF16 for want of one.
        return x.new_zeros(channels + -channels % 16) if x.dtype == torch.float16 else None
    bias = bias if bias.dtype == x.dtype else bias.to(x.dtype)
    return F.pad(bias, (0, -channels % 16)) if channels % 16 else bias.contiguous()


class BlockScaledMm(Backend):
    """MX and NVFP4 on block-scaled tensor cores, through torch's `scaled_mm`."""

    name = "block_scaled_mm"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        spec = problem.spec
        if refusal := None if is_nvfp4(spec) else mx_refusal(spec):
            return refusal
        if not spec.activations or spec.activations.element != spec.weights.element:
            return Refusal(Cause.FORMAT, "needs one element format on both sides")
        # torch has no MXFP4 kernel for the consumer cards that came after sm100.
        is_mxfp4 = spec.weights.element == "e2m1" and not is_nvfp4(spec)
        if refusal := card_refusal(problem.device, (10, 0), only=is_mxfp4):
            return refusal
        return None if problem.dtype == torch.bfloat16 else Refusal(Cause.LAYER, "needs BF16 outputs")

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        left = once(self.quantize_to_tiles, x, activations, weight)
        # Anew for each call. A kept copy would miss a write through `.data`, and then meet new codes with old scales.
        right = Tiled(weight.codes, swizzle(weight.scales), weight.outer_scales)
        operands = left.codes, left.tiles, right.codes, right.tiles, activations.block_columns, x.dtype
        # torch's MXFP4 kernel drops a bias without a word, and NVFP4's must come after the scale of each token.
        if bias is not None and activations.element == "e4m3":
            return _block_scaled_mm(*operands, _bias_to_fuse(bias, x, weight.rows))[:, : weight.rows]
        result = _block_scaled_mm(*operands)[:, : weight.rows]
        if left.outer_scales is not None and right.outer_scales is not None:
            return rescale(result, left.outer_scales, right.outer_scales, bias, x.dtype)
        return result if bias is None else result.add_(bias)

    def quantize_to_tiles(self, x: Tensor, scheme: Scheme) -> Tiled:
        inputs = self.quantize(x, scheme)
        return Tiled(inputs.codes, swizzle_any_rows(inputs.scales), inputs.outer_scales)


class IntMm(Backend):
    """INT8 tensor cores through `torch._int_mm`, which needs more than 16 rows and multiples of 8 features."""

    name = "int_mm"
    native = True

    def refusal(self, problem: Problem) -> Refusal | None:
        return rowwise_refusal(problem, "int8") or card_refusal(problem.device, (8, 0))

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert activations is not None
        inputs = once(self.quantize, x, activations, weight)
        left = pad(inputs.codes, 1, 8)
        # A compiled graph always adds the rows, because a branch on their count would recompile.
        if torch.compiler.is_compiling() or inputs.rows <= 16:
            left = F.pad(left, (0, 0, 0, 16))
        sums = torch._int_mm(left, pad(weight.codes, 8, 8).T)
        return rescale(sums[: inputs.rows, : weight.rows], inputs.scales, weight.scales, bias, x.dtype)


class Dequantized(Backend):
    """Any format on any accelerator: both sides are dequantized for the vendor's own matmul."""

    name = "dequantized"
    native = False

    def refusal(self, problem: Problem) -> Refusal | None:
        return Refusal(Cause.DEVICE, "is for accelerators") if problem.device.type == "cpu" else None

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        inputs = x if activations is None else once(self.fake_quantize, x, activations, weight)
        return F.linear(inputs, weight.dequantize(x.dtype), None if bias is None else bias.to(x.dtype))


@torch.library.custom_op("dqc::block_scaled_mm", mutates_args=())
def _block_scaled_mm(
    left: Tensor, left_tiles: Tensor, right: Tensor, right_tiles: Tensor,
    block_columns: int, dtype: torch.dtype, bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Opaque to the compiler, which does not know these dtypes on every release of torch."""
    is_fp4 = right.dtype == torch.uint8
    element = torch.float4_e2m1fn_x2 if is_fp4 else torch.float8_e4m3fn
    # Four blocks wide, as the scales' tiles are.
    tile_bytes = 4 * block_columns // (2 if is_fp4 else 1)
    left, right = pad(left, 1, tile_bytes).view(element), pad(right, 16, tile_bytes).view(element)
    blocks = F.ScalingType.BlockWise1x32 if block_columns == 32 else F.ScalingType.BlockWise1x16
    scale_dtype = torch.float8_e8m0fnu if block_columns == 32 else torch.float8_e4m3fn
    scales = left_tiles.view(scale_dtype), blocks, right_tiles.view(scale_dtype), blocks
    layout = F.SwizzleType.SWIZZLE_32_4_4
    return F.scaled_mm(left, right.T, *scales, layout, layout, bias=bias, output_dtype=dtype)


@_block_scaled_mm.register_fake
def _(left: Tensor, left_tiles: Any, right: Tensor, right_tiles: Any, width: int, dtype: Any, *bias: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0] + -right.shape[0] % 16, dtype=dtype)


def pad(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    extra_rows, extra_columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    if extra_rows == 0 and extra_columns == 0:
        return matrix.contiguous()
    # Not every device pads FP8; the zero byte is zero in each format.
    raw = matrix.view(torch.uint8) if matrix.dtype == torch.float8_e4m3fn else matrix
    return F.pad(raw, (0, extra_columns, 0, extra_rows)).view(matrix.dtype)


class BlockFp8Mm(Backend):
    """FP8 in blocks of 128 through cuBLAS, which has that kernel for sm90 alone."""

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
