"""Exchanges between the lanes of a warp."""

import numpy as np

from tests.support.ptx.faults import require
from tests.support.ptx.formats import U32
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.machine import LANES

SOURCE_LANES = {
    "bfly": lambda operand: LANES ^ operand,
    "idx": lambda operand: operand,
    "up": lambda operand: np.where(operand <= LANES, LANES - operand, LANES),
    "down": lambda operand: np.where(LANES + operand < 32, LANES + operand, LANES),
}
REDUCTIONS = {"add": np.add, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or}
KEEPING_NAN = {"min": np.minimum, "max": np.maximum}


@instruction("shfl.sync", modifiers=" ".join(SOURCE_LANES))
def shuffle(opcode):
    source_lanes = opcode.choice(SOURCE_LANES)
    whole_warp = 0 if "up" in opcode.modifiers else 31

    def execute(warp, result, source, lane, segments, members):
        require(segments == whole_warp, "a shuffle within part of a warp")
        lanes = source_lanes(warp.read(lane, U32).reshape(-1, 32) & 31)
        warp.write(result, warp.read(source, U32).take(32 * warp.batch.block_numbers + lanes).ravel())

    return execute


@instruction("redux.sync", modifiers=f"{' '.join(REDUCTIONS)} NaN", collective=True)
def reduce_lanes(opcode):
    function = opcode.choice(KEEPING_NAN if "NaN" in opcode.modifiers else REDUCTIONS)
    type_ = opcode.types[0]

    def execute(warp, result, source, members):
        require(warp.uniform(members) == 0xFFFFFFFF, "a reduction over part of a warp")
        values = warp.read(source, type_).reshape(-1, 32)[:, warp.active_lanes()]
        warp.write(result, function.reduce(values, axis=1, dtype=type_.dtype).repeat(32))

    return execute


@instruction("elect.sync", collective=True)
def elect(opcode):
    def execute(warp, results, members):
        leader = warp.active_lanes()[0]
        warp.write(results[0], np.full(warp.registers.lanes, leader, "u4"))
        warp.write(results[1], np.tile(leader == LANES, warp.batch.blocks))

    return execute
