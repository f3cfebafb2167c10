"""Write a program out as a Triton kernel that holds one row in registers, in pieces of one width."""

from __future__ import annotations

from dqc.kernels.fusion.ending import Ending
from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, POINTWISE, STORE, Piece, Program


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
        return POINTWISE[step.op].format(*(self._value(operand, piece) for operand in step.operands))


def _row_pointer(parts: tuple[int, ...], token: str) -> str:
    x, others = f"x{parts[0]}", parts[1:]
    own = f"{x} + sample * {x}_sample_stride + ({token}) * {x}_token_stride"
    return f"tl.where({token} < {x}_tokens, {own}, {_row_pointer(others, f'{token} - {x}_tokens')})" if others else own
