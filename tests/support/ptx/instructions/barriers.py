"""The barrier of a thread block, and mbarriers, which also count the bytes of copies."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.ptx.faults import Fault, require
from tests.support.ptx.instructions.table import instruction

SCOPES = "shared cta acquire release relaxed"


@dataclass
class MBarrier:
    arrivals: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    # Functions that land a copy, and return its size.
    copies: list = field(default_factory=list)

    def count(self, arrivals=0, awaited_bytes=0):
        self.arrived += arrivals
        self.awaited_bytes += awaited_bytes
        if self.arrived == self.arrivals and self.awaited_bytes == 0:
            self.phase ^= 1
            self.arrived = 0


def mbarrier_at(warp, address):
    if (barrier := warp.batch.mbarriers.get(warp.uniform_address(address))) is None:
        raise Fault("no mbarrier was initialized there")
    return barrier


def ignore(opcode):
    """Memory is coherent here, and a warp's lanes run in step."""
    return lambda warp, *operands: None


for _name in ("bar.warp.sync", "membar", "prefetch"):
    instruction(_name, modifiers="cta gl global tensormap L2")(ignore)
instruction("fence", modifiers=f"{SCOPES} proxy async tensormap gpu sc acq_rel mbarrier_init cluster")(ignore)


@instruction("bar.sync", "barrier.sync", modifiers="aligned", collective=True)
def block_barrier(opcode):
    def execute(warp, number, threads=None):
        batch = warp.batch
        if warp.barrier_goal is None:
            require(threads in (None, 32 * batch.warps), "a barrier for part of a block")
            warp.barrier_goal = (batch.barrier_arrivals // batch.warps + 1) * batch.warps
            batch.barrier_arrivals += 1
            if batch.barrier_arrivals == warp.barrier_goal:
                batch.shared.synchronize()
        if batch.barrier_arrivals < warp.barrier_goal:
            return True
        warp.barrier_goal = None
        return False

    return execute


@instruction("mbarrier.init", modifiers=SCOPES, collective=True)
def initialize(opcode):
    def execute(warp, address, arrivals):
        warp.batch.mbarriers[warp.uniform_address(address)] = MBarrier(warp.uniform(arrivals))

    return execute


@instruction("mbarrier.inval", modifiers=SCOPES, collective=True)
def invalidate(opcode):
    def execute(warp, address):
        if mbarrier_at(warp, address).copies:
            raise Fault("a copy is still in flight")
        del warp.batch.mbarriers[warp.uniform_address(address)]

    return execute


@instruction("mbarrier.arrive", modifiers=f"{SCOPES} expect_tx", collective=True)
def arrive(opcode):
    def execute(warp, state, address, amount=1):
        total = len(warp.active_lanes()) * warp.uniform(amount)
        if "expect_tx" in opcode.modifiers:
            mbarrier_at(warp, address).count(len(warp.active_lanes()), awaited_bytes=total)
        else:
            mbarrier_at(warp, address).count(total)

    return execute


@instruction("mbarrier.try_wait.parity", modifiers=SCOPES, collective=True)
def wait(opcode):
    """Only as much lands as ends the phase."""

    def execute(warp, result, address, parity):
        barrier, phase = mbarrier_at(warp, address), warp.uniform(parity) & 1
        while barrier.phase == phase and barrier.copies:
            barrier.count(awaited_bytes=-barrier.copies.pop(0)())
        if warp.batch.tensor_core:
            warp.batch.tensor_core.work_until(barrier, phase)
        if barrier.phase == phase:
            return True
        warp.write(result, np.ones(warp.registers.lanes, bool))
        return False

    return execute
