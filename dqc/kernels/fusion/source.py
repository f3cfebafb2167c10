"""Write a program out as a Triton kernel that holds one row in registers, in pieces of one width."""

from __future__ import annotations

from functools import reduce

from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, POINTWISE, Piece, Program
from dqc.quant_methods.scales import fp32_scale_range
from dqc.quant_methods.scheme import ELEMENTS


class Source:
    """The kernel takes `out, scales, tokens`, then for each input its pointer, two strides and its count of tokens.

    It stores codes of `element` and a scale, or without an element the rotated values.
    """

    def __init__(self, program: Program, width: int, group: int, element: str | None) -> None:
        self._program, self._width = program, width
        self._names: dict[tuple[int, Piece], str] = {}
        self._lines = [
            "row = tl.program_id(0)",
            "sample, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)",
            f"column = tl.arange(0, {width})",
            f"out += row.to(tl.int64) * {program.width}",
        ]
        loads = {index: step.operands for index, step in enumerate(program.steps) if step.op in (LOAD, BROADCAST)}
        self._lines += [f"row{index} = {_row_pointer(parts, 'token')}" for index, parts in loads.items()]
        rotated = {piece: f"rotated{piece.start}" for piece in program.pieces(width)}
        for piece, name in rotated.items():
            self._lines.append(f"{name} = hadamard.rotate({self._padded(len(program.steps) - 1, piece)}, {group})")
        self._store(rotated, element)

        inputs = [f"x{number}" for parts in loads.values() for number in parts]
        parameters = ", ".join(f"{x}, {x}_sample_stride, {x}_token_stride, {x}_tokens" for x in inputs)
        self.name = "fused_quantize" if element else "fused_rotate"
        self.token_counts = ["tokens", *(f"{x}_tokens" for x in inputs)]
        header = f"def {self.name}(out, scales, tokens, {parameters}, CARD: tl.constexpr):"
        self.text = "\n    ".join([header, *self._lines]) + "\n"

    def _store(self, rotated: dict[Piece, str], element: str | None) -> None:
        stored = "numbers.narrow({}, out.dtype.element_ty)"
        if element:
            largest = ELEMENTS[element].largest
            magnitudes = reduce(POINTWISE["maximum"].format, (f"tl.abs({name})" for name in rotated.values()))
            self._lines += [
                f"amax = tl.max(numbers.magnitude_bits({magnitudes})).to(tl.float32, bitcast=True)",
                f"scale = numbers.fp32_scale(amax, {largest!r}, *{fp32_scale_range(largest)!r})",
                "tl.store(scales + row, scale)",
                "out = out.to(tl.pointer_type(tl.uint8))",
            ]
            stored = f"numbers.encode(numbers.divide({{}}, scale, CARD), {element!r}, CARD)"
        for piece, name in rotated.items():
            self._lines.append(f"tl.store(out + {piece.start} + column, {stored.format(name)}, {self._mask(piece)})")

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
