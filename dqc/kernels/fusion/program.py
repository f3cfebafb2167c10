"""How to compute one row of a matrix, as data, so that it can be an operator's argument; and its torch twin."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# LOAD reads a tensor that has every row; BROADCAST, one with a row for each sample, or just one.
LOAD, BROADCAST, CONSTANT, MEAN, CONCAT = "load", "broadcast", "constant", "mean", "concat"
# It passes its operand on, and also writes it out for other readers, as the next of the kernel's side outputs.
STORE = "store"
# Each step makes an FP32 tensor in `evaluate`, so a video's rows are taken a few at a time.
VALUES_AT_ONCE = 1 << 24
# On FP32 values: in Triton, and in torch.
POINTWISE: dict[str, tuple[str, Any]] = {
    "add": ("{0} + {1}", torch.add),
    "sub": ("{0} - {1}", torch.sub),
    "mul": ("{0} * {1}", torch.mul),
    "div": ("{0} / {1}", torch.div),
    "neg": ("-{0}", torch.neg),
    "exp2": ("tl.exp2({0})", torch.exp2),
    "erf": ("tl.erf({0})", torch.erf),
    "rsqrt": ("tl.rsqrt({0})", torch.rsqrt),
    "maximum": ("tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)", torch.maximum),
    "minimum": ("tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)", torch.minimum),
    "round_to_bfloat16": ("{0}.to(tl.bfloat16).to(tl.float32)", lambda values: values.bfloat16().float()),
    "round_to_float16": ("{0}.to(tl.float16).to(tl.float32)", lambda values: values.half().float()),
}

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{op: in_torch for op, (_, in_torch) in POINTWISE.items()},
    MEAN: lambda values: values.mean(-1, keepdim=True),
    CONCAT: lambda *parts: torch.cat(parts, -1),
    STORE: lambda values: values,
}


class Step(NamedTuple):
    op: str
    # Of its result. A width of 1 broadcasts along the row.
    width: int
    # Earlier steps. For a load, the kernel's input tensors, which are joined along their tokens if there are several.
    operands: tuple[int, ...] = ()
    constant: float = 0.0


class Piece(NamedTuple):
    start: int
    length: int


class Program(NamedTuple):
    """The last step's result is the row."""

    steps: tuple[Step, ...]

    @property
    def width(self) -> int:
        return self.steps[-1].width

    @property
    def stores(self) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.op == STORE]

    @property
    def loads(self) -> dict[int, Step]:
        """The steps that read the kernel's inputs, in the inputs' order."""
        return {index: step for index, step in enumerate(self.steps) if step.op in (LOAD, BROADCAST)}

    def extent(self, inputs: list[Tensor]) -> tuple[int, int]:
        """The samples and tokens that the inputs broadcast to."""
        parts = next(step.operands for step in self.steps if step.op == LOAD)
        return inputs[parts[0]].shape[0], sum(inputs[part].shape[1] for part in parts)

    def to_json(self) -> str:
        return json.dumps(self.steps, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Program:
        return Program(
            tuple(Step(op, width, tuple(operands), value) for op, width, operands, value in json.loads(text))
        )

    def pieces(self, width: int, index: int = -1) -> list[Piece]:
        """Pieces of at most `width` that cover a step's result. None straddles the parts of a concatenation."""
        parts = itertools.pairwise(sorted(self._seams(index)))
        return [Piece(start, min(width, stop - start)) for first, stop in parts for start in range(first, stop, width)]

    def offsets(self, concat: Step) -> list[int]:
        return list(itertools.accumulate((self.steps[part].width for part in concat.operands[:-1]), initial=0))

    def _seams(self, index: int) -> set[int]:
        seams: list[set[int]] = []
        for step in self.steps:
            own = {0, step.width}
            if step.op == CONCAT:
                parts = zip(step.operands, self.offsets(step), strict=True)
                own |= {offset + seam for part, offset in parts for seam in seams[part]}
            elif step.op in POINTWISE or step.op == STORE:
                own = own.union(*(seams[other] for other in step.operands if self.steps[other].width == step.width))
            seams.append(own)
        return seams[index]


def evaluate(program: Program, inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The kernel's twin: the rows, and then the side outputs, each as [samples × tokens, columns]."""
    samples, tokens = program.extent(inputs)
    wanted = [len(program.steps) - 1, *program.stores]
    outputs = [inputs[0].new_empty(samples, tokens, program.steps[index].width, dtype=dtype) for index in wanted]
    loaded = {index: _joined([inputs[part] for part in step.operands]) for index, step in program.loads.items()}
    length = max(VALUES_AT_ONCE // (samples * program.width), 1)
    for start in range(0, tokens, length):
        run = slice(start, start + length)
        known = {index: x[:, run] if program.steps[index].op == LOAD else x for index, x in loaded.items()}
        for output, values in zip(outputs, _compute(program, known, wanted), strict=True):
            output[:, run] = values
    return [output.flatten(0, 1) for output in outputs]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _compute(program: Program, loaded: dict[int, Tensor], wanted: list[int]) -> list[Tensor]:
    device = next(iter(loaded.values())).device
    last_reader = dict.fromkeys(wanted, len(program.steps))
    for index, step in reversed(list(enumerate(program.steps))):
        if index in last_reader and step.op in OPERATIONS:
            last_reader = dict.fromkeys(step.operands, index) | last_reader
    values: dict[int, Tensor] = {}
    for index in sorted(last_reader):
        step = program.steps[index]
        if step.op in (LOAD, BROADCAST):
            values[index] = loaded[index].float()
        elif step.op == CONSTANT:
            values[index] = torch.full((), step.constant, dtype=torch.float32, device=device)
        else:
            values[index] = OPERATIONS[step.op](*(values[operand] for operand in step.operands))
        values = {other: tensor for other, tensor in values.items() if last_reader[other] > index}
    return [values[index] for index in wanted]
