"""Compile and launch the kernel that computes a program's rows, rotates them and quantizes them."""

from __future__ import annotations

import hashlib
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels import swizzle
from dqc.kernels.fusion.ending import Ending
from dqc.kernels.fusion.program import Program
from dqc.kernels.fusion.source import Source
from dqc.kernels.gpu import hadamard, launch, numbers, quantize_kernels
from dqc.kernels.gpu.quantize import MOST_PIECES, MOST_REGISTERS, NARROWEST_PIECE, WIDEST_ROW

# With contraction, LLVM joins a BF16 product and sum into one instruction, which skips the rounding between them.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": False}
# Wan's norms spill below 168 registers. With up to four warps a row, a multiprocessor still holds three rows then.
FEW_WARPS, REGISTERS_OF_FEW_WARPS = 4, 168


def piece_width(program: Program) -> int | None:
    """The narrowest pieces that hold the row in few enough registers, or None if it has too many parts for that."""
    width = NARROWEST_PIECE
    while len(program.pieces(width)) > MOST_PIECES:
        width *= 2
        if width * MOST_PIECES >= 2 * WIDEST_ROW:
            return None
    return width


def empty_outputs(
    program: Program, ending: Ending, inputs: list[Tensor], tensor_scale: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The ending's results, and the side outputs."""
    samples, tokens = program.extent(inputs)
    widths = [program.steps[index].width for index in program.stores]
    sides = [inputs[0].new_empty(samples * tokens, width, dtype=ending.dtype) for width in widths]
    return ending.empty(samples * tokens, program.width, inputs[0].device, tensor_scale), sides


def run(
    program: Program, ending: Ending, inputs: list[Tensor], tensor_scale: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    results, sides = empty_outputs(program, ending, inputs, tensor_scale)
    out, block_scales, outer_scales = (*results, None, None)[:3]
    assert out is not None
    if ending.scheme and not ending.scheme.block_columns:  # To the kernel, a row's only scale is an outer one.
        block_scales, outer_scales = None, block_scales
    elif ending.scheme and ending.result == "swizzled":
        swizzle.zero_padding(results[1], len(out), -(-program.width // ending.scheme.block_columns))
    arguments: list[Any] = [out, outer_scales, block_scales, tensor_scale, program.extent(inputs)[1], *sides]
    for x in inputs:
        x = x if x.stride(2) == 1 else x.contiguous()
        (samples, length, _), (sample_stride, token_stride, _) = x.shape, x.stride()
        arguments += x, sample_stride * (samples > 1), token_stride * (length > 1), length
    kernel, warps = _generate(program, ending)
    card = launch.card_of(out.device).capability
    registers = REGISTERS_OF_FEW_WARPS if warps <= FEW_WARPS else MOST_REGISTERS
    launch.launch(kernel, (len(out),), *arguments, CARD=card, num_warps=warps, maxnreg=registers, **OPTIONS)
    return results, sides


@cache
def _generate(program: Program, ending: Ending) -> tuple[Any, int]:
    width = piece_width(program)
    assert width is not None
    source = Source(program, width, ending)
    # Triton reads a kernel's source through `inspect`, which looks in `linecache`.
    file = f"<{source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    modules = {"tl": tl, "hadamard": hadamard, "numbers": numbers, "quantize_kernels": quantize_kernels}
    scope = {"__name__": __name__, **modules}
    exec(compile(source.text, file, "exec"), scope)
    # A new resolution must not compile a new kernel.
    return triton.jit(scope[source.name], do_not_specialize=source.counts), width // NARROWEST_PIECE
