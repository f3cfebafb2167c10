"""What each instruction does. Importing a module here adds its instructions to the table."""

from collections.abc import Callable
from typing import NamedTuple

from tests.support.ptx.instructions import (  # noqa: F401
    arithmetic,
    async_copies,
    barriers,
    bits,
    conversions,
    lanes,
    loads,
    matrices,
    tensor_memory,
)
from tests.support.ptx.instructions.table import decode
from tests.support.ptx.parser import Instruction


class Step(NamedTuple):
    instruction: Instruction
    # Takes the warp and the operands, and returns True if the warp must wait. A branch or a return has None.
    execute: Callable | None
    is_collective: bool


def steps_of(program):
    steps = [Step(instruction, *decode(instruction.opcode)) for instruction in program.instructions]
    return matrices.with_implied_waits(steps)
