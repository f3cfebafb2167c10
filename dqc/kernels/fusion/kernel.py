"""Write, compile and launch the Triton kernel that computes a row in registers, rotates it and quantizes it."""

from __future__ import annotations

import hashlib
import linecache
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels import swizzle
from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, POINTWISE, STORE, Piece, Program
from dqc.kernels.gpu import hadamard, launch, numbers, quantize, quantize_kernels
from dqc.kernels.gpu.quantize import MOST_PIECES, MOST_REGISTERS, NARROWEST_PIECE, WIDEST_ROW
from dqc.kernels.swizzle import unswizzle
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.scheme import StaticScheme, narrow_to

Result = Literal["codes", "swizzled", "values"]

# With contraction, LLVM joins a BF16 product and sum into one instruction, which skips the rounding between them.
OPTIONS: dict[str, Any] = {"enable_fp_fusion": False}
# Wan's norms spill below 168 registers. With up to four warps a row, a multiprocessor still holds three rows then.
FEW_WARPS, REGISTERS_OF_FEW_WARPS = 4, 168


@dataclass(frozen=True)
class Ending:
    """What a fused kernel does with the rows that it has computed: the work of the operator that it replaces."""

    result: Result
    # Of the rows, and of a result that is values.
    dtype: torch.dtype
    # Of the Hadamard rotation.
    group: int
    # None: the rows are only rotated. A static scheme's scale is an argument of each call.
    scheme: Scheme | None = None
    is_static: bool = False

    def constants(self) -> dict[str, Any]:
        assert self.scheme is not None
        constants = quantize.format_constants(self.scheme, self.is_static)
        return constants | {"GROUP": self.group, "SWIZZLED": self.result == "swizzled"}

    def empty(self, rows: int, columns: int, device: torch.device, tensor_scale: Tensor | None) -> list[Tensor]:
        if self.result == "values":
            return [torch.empty(rows, columns, dtype=self.dtype, device=device)]
        scheme = self._scheme_with(tensor_scale)
        return quantize.empty_results(scheme, rows, columns, device, self.result == "swizzled")

    def unfused(self, x: Tensor, tensor_scale: Tensor | None) -> list[Tensor]:
        if self.scheme is None:
            return [quantize.rotate(x, self.group)]
        scheme = self._scheme_with(tensor_scale)
        if self.result == "values":
            return [quantize.fake_quantize(x, scheme)]
        if self.result == "swizzled":
            return quantize.quantize_swizzled(x, scheme)
        return quantize.tensors_of(quantize.quantize(x, scheme))

    def twin(self, x: Tensor, tensor_scale: Tensor | None) -> Tensor:
        """In plain torch, the values that the results should stand for."""
        values = rotate(x, self.group) if self.scheme is None else self._scheme_with(tensor_scale).fake_quantize(x)
        return narrow_to(values, self.dtype).float() if self.result == "values" else values

    def values_of(self, results: list[Tensor], columns: int, tensor_scale: Tensor | None) -> Tensor:
        if self.result == "values":
            return results[0].float()
        scheme = quantize.stored_scheme(self._scheme_with(tensor_scale))
        codes, scales, *outer_scales = results
        if self.result == "swizzled":
            plain = scheme.empty(len(codes), columns, "meta").scales
            scales = unswizzle(scales, len(codes), plain.shape[1]).view(plain.dtype)
        return Quantized(scheme, codes, scales, columns, *outer_scales).dequantize()

    def _scheme_with(self, tensor_scale: Tensor | None) -> Scheme:
        assert self.scheme is not None
        return StaticScheme(*astuple(self.scheme), tensor_scale) if self.is_static else self.scheme  # type: ignore[call-arg]


class Source:
    """The kernel takes `out, outer_scales, block_scales, given` as the plain quantizer does, and then `tokens`.

    The side outputs follow, and for each input its pointer, two strides and its count of tokens.
    """

    def __init__(self, program: Program, width: int, ending: Ending) -> None:
        self._program, self._width = program, width
        self._names: dict[tuple[int, Piece], str] = {}
        self._lines = [
            "row = tl.program_id(0)",
            "sample, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)",
            f"column = tl.arange(0, {width})",
        ]
        self._lines += [f"row{index} = {_row_pointer(step.operands, 'token')}" for index, step in program.loads.items()]
        for index in program.stores:
            self._store_side_output(index)
        rotated = {piece: f"rotated{piece.start}" for piece in program.pieces(width)}
        for piece, name in rotated.items():
            values = self._padded(len(program.steps) - 1, piece)
            self._lines.append(f"{name} = hadamard.rotate({values}, {ending.group})")
        self._store_result(rotated, ending)

        widths = {f"x{number}": step.width for step in program.loads.values() for number in step.operands}
        parameters = ["out, outer_scales, block_scales, given, tokens", *(f"side{index}" for index in program.stores)]
        parameters += [f"{x}, {x}_sample_stride, {x}_token_stride, {x}_tokens" for x in widths]
        self.name = "fused_quantize" if ending.scheme else "fused_rotate"
        # The arguments that change with the resolution. Where rows have one value, so does a sample's stride.
        self.counts = ["tokens", *(f"{x}_tokens" for x in widths)]
        self.counts += [f"{x}_sample_stride" for x, columns in widths.items() if columns == 1]
        header = f"def {self.name}({', '.join(parameters)}, CARD: tl.constexpr):"
        self.text = "\n    ".join([header, *self._lines]) + "\n"

    def _store_side_output(self, index: int) -> None:
        # All pieces are computed first, since no load can be issued ahead of a store that might change it.
        names = {piece: self._value(index, piece) for piece in self._program.pieces(self._width, index)}
        for piece, name in names.items():
            self._store_run(f"side{index}", name, piece, self._program.steps[index].width)

    def _store_result(self, rotated: dict[Piece, str], ending: Ending) -> None:
        columns = self._program.width
        if ending.scheme is None:
            for piece, name in rotated.items():
                self._store_run("out", f"numbers.narrow({name}, out.dtype.element_ty)", piece, columns)
            return
        constants, blank = ending.constants(), ending.scheme.empty(1, columns, "meta")
        of_outer = ", ".join(repr(constants[name]) for name in ("ELEMENT", "OUTER", "TOP", "SMALLEST", "CEILING"))
        pieces = ", ".join(rotated.values())
        self._lines.append(f"outer = quantize_kernels.outer_scale(({pieces},), outer_scales, given, {of_outer})")
        lengths = f"{columns}, {blank.codes.shape[1]}, {blank.scales.shape[1]}"
        keywords = ", ".join(f"{name}={value!r}" for name, value in constants.items())
        for piece, name in rotated.items():
            arguments = f"{name}, outer, out, block_scales, {piece.start}, {lengths}, {piece.length}"
            self._lines.append(f"quantize_kernels.quantize_piece({arguments}, {keywords}, CARD=CARD)")

    def _store_run(self, pointer: str, values: str, piece: Piece, columns: int) -> None:
        self._lines.append(f"quantize_kernels.store_run({pointer}, {values}, {piece.start}, {columns}, {piece.length})")

    def _padded(self, index: int, piece: Piece) -> str:
        """With zeros past the piece's end."""
        values, mask = self._value(index, piece), self._mask(piece)
        return values if mask is None else f"tl.where({mask}, {values}, 0.0)"

    def _mask(self, piece: Piece) -> str | None:
        return None if piece.length == self._width else f"column < {piece.length}"

    def _value(self, index: int, piece: Piece) -> str:
        """The name of a piece of a step's result, which is computed where it is first needed."""
        step = self._program.steps[index]
        if step.op == CONSTANT:
            return f"({step.constant!r})"
        if step.op == STORE:
            return self._value(step.operands[0], piece)
        if step.op == CONCAT:
            parts = zip(self._program.offsets(step), step.operands, strict=True)
            offset, part = [(offset, part) for offset, part in parts if offset <= piece.start][-1]
            return self._value(part, Piece(piece.start - offset, piece.length))
        key = index, Piece(0, 1) if step.width == 1 else piece
        if key not in self._names:
            expression = self._expression(*key)
            self._names[key] = f"v{len(self._names)}"
            self._lines.append(f"{self._names[key]} = {expression}")
        return self._names[key]

    def _expression(self, index: int, piece: Piece) -> str:
        step = self._program.steps[index]
        if step.op in (LOAD, BROADCAST):
            columns = "" if step.width == 1 else f" + {piece.start} + column, {self._mask(piece)}"
            return f"tl.load(row{index}{columns}).to(tl.float32)"
        if step.op == MEAN:
            (operand,) = step.operands
            pieces = [self._padded(operand, own) for own in self._program.pieces(self._width, operand)]
            return f"tl.sum({' + '.join(pieces)}) * {1 / self._program.steps[operand].width!r}"
        return POINTWISE[step.op][0].format(*(self._value(operand, piece) for operand in step.operands))


def _row_pointer(parts: tuple[int, ...], token: str) -> str:
    x, others = f"x{parts[0]}", parts[1:]
    own = f"{x} + sample * {x}_sample_stride + ({token}) * {x}_token_stride"
    return f"tl.where({token} < {x}_tokens, {own}, {_row_pointer(others, f'{token} - {x}_tokens')})" if others else own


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
