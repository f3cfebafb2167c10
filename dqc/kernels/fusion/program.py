"""How to compute one row of a matrix, as data, so that it can be an operator's argument."""

from __future__ import annotations

import itertools
import json
from typing import NamedTuple

from torch import Tensor

# LOAD reads a tensor that has every row; BROADCAST, one with a row for each sample, or just one.
LOAD, BROADCAST, CONSTANT, MEAN, CONCAT = "load", "broadcast", "constant", "mean", "concat"
# It passes its operand on, and also writes it out for other readers, as the next of the kernel's side outputs.
STORE = "store"
# In Triton, on FP32 values.
POINTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "exp2": "tl.exp2({0})",
    "erf": "tl.erf({0})",
    "rsqrt": "tl.rsqrt({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "round_to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
    "round_to_float16": "{0}.to(tl.float16).to(tl.float32)",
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
