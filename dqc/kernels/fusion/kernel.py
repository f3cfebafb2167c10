"""Compile and launch the kernel that computes a program's rows, rotates them and quantizes them."""

from __future__ import annotations

import hashlib
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.fusion.program import Program
from dqc.kernels.fusion.source import Source
from dqc.kernels.gpu import hadamard, launch, numbers
from dqc.kernels.gpu.quantize import MOST_PIECES, MOST_REGISTERS, NARROWEST_PIECE, WIDEST_ROW


def piece_width(program: Program) -> int | None:
    """The narrowest pieces that hold the row in few enough registers, or None if it has too many parts for that."""
    width = NARROWEST_PIECE
    while len(program.pieces(width)) > MOST_PIECES:
        width *= 2
        if width * MOST_PIECES >= 2 * WIDEST_ROW:
            return None
    return width


def run(
    program: Program,
    group: int,
    element: str | None,
    out: Tensor,
    scales: Tensor | None,
    tokens: int,
    inputs: list[Tensor],
) -> None:
    """`out` gets codes of `element`, or without one the rotated values."""
    arguments: list[Any] = []
    for x in inputs:
        x = x if x.stride(2) == 1 else x.contiguous()
        (samples, length, _), (sample_stride, token_stride, _) = x.shape, x.stride()
        arguments += x, sample_stride * (samples > 1), token_stride * (length > 1), length
    kernel, warps = _generate(program, group, element)
    constants = {"CARD": launch.card_of(out.device).capability, "num_warps": warps, "maxnreg": MOST_REGISTERS}
    launch.launch(kernel, (len(out),), out, scales, tokens, *arguments, **constants)


@cache
def _generate(program: Program, group: int, element: str | None) -> tuple[Any, int]:
    width = piece_width(program)
    assert width is not None
    source = Source(program, width, group, element)
    # Triton reads a kernel's source through `inspect`, which looks in `linecache`.
    file = f"<{source.name} {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": tl, "hadamard": hadamard, "numbers": numbers}
    exec(compile(source.text, file, "exec"), scope)
    # A new resolution must not compile a new kernel.
    return triton.jit(scope[source.name], do_not_specialize=source.token_counts), width // NARROWEST_PIECE
