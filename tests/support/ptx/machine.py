"""The state that instructions act on.

NumPy's cost is in the call, so thread blocks run in batches: a Warp is one warp of every block in its batch, and a
register an array of 32 lanes for each block. Blocks that would synchronize differently raise Diverged, and are then
run apart.
"""

from functools import lru_cache

import numpy as np

from tests.support.ptx.formats import U32, U64, UNSIGNED, decode
from tests.support.ptx.memory import POISON, SharedMemory
from tests.support.ptx.parser import Negation, Register

LANES = np.arange(32)


class Diverged(Exception):
    def __init__(self, rows):
        """Blocks whose rows are equal may stay together."""
        self.groups = np.unique(rows, axis=0, return_inverse=True)[1].ravel()


def same_in_every_block(rows):
    if len(rows) > 1 and np.count_nonzero(rows != rows[0]):
        raise Diverged(rows)
    return rows[0]


class Batch:
    def __init__(self, blocks, warps, shared_bytes, global_memory):
        self.blocks = blocks
        self.warps = warps
        self.block_numbers = np.arange(blocks)[:, None]
        self.block_of_lane = np.arange(blocks).repeat(32)
        self.global_memory = global_memory
        self.shared = SharedMemory(blocks, shared_bytes, warps)
        self.barrier_arrivals = 0
        # By address.
        self.mbarriers = {}
        # On sm100, once allocated.
        self.tensor_core = None


class AsyncGroups:
    """Work that is issued, committed in groups, and done as late as it may be: when it is waited for."""

    def __init__(self):
        self.committed = []
        self.open = []

    def __bool__(self):
        return bool(self.open) or any(self.committed)

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, groups_left):
        while len(self.committed) > groups_left:
            for finish in self.committed.pop(0):
                finish()

    def finish_all(self):
        """The groups stay, empty, so later waits count as before."""
        for group in (*self.committed, self.open):
            while group:
                group.pop(0)()


@lru_cache(maxsize=4096)
def _filled(value, bits, lanes):
    return np.full(lanes, value & (2**bits - 1), UNSIGNED[bits])


class Registers(dict):
    """Operand -> unsigned array. An array is never changed, so registers may share one."""

    def __init__(self, lanes):
        self.lanes = lanes

    def __missing__(self, operand):
        if isinstance(operand, Negation):
            return ~self[operand.predicate]
        if isinstance(operand, Register):
            return _filled(POISON * 0x0101010101010101, operand.bits, self.lanes)
        return _filled(operand, 64, self.lanes)


class Warp:
    def __init__(self, batch, number):
        self.batch = batch
        self.number = number
        self.registers = Registers(32 * batch.blocks)
        # The lanes that the current instruction acts on, or None for all.
        self.mask = None
        self.barrier_goal = None
        self.copies = AsyncGroups()
        self.bulk_stores = AsyncGroups()
        self.products = AsyncGroups()

    def read(self, operand, type_):
        if type(operand) is int:
            return _filled(operand, type_.bits, self.registers.lanes).view(type_.dtype)
        stored = self.registers[operand]
        if 8 * stored.itemsize > type_.bits > 1:
            stored = stored.astype(UNSIGNED[type_.bits])
        return stored.view(type_.dtype)

    def read_numbers(self, operand, type_):
        return decode(self.read(operand, type_), type_)

    def read_bytes(self, operands, type_=U32):
        """[lanes, bytes] of a vector."""
        vector = np.empty((self.registers.lanes, len(operands)), type_.dtype)
        for place, operand in enumerate(operands):
            vector[:, place] = self.read(operand, type_)
        return vector.view("u1")

    def write(self, register, values):
        """A wider register is filled with the sign of a signed value."""
        dtype = UNSIGNED[register.bits]
        stored = values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)
        if self.mask is not None:
            stored = np.where(self.mask, stored, self.registers[register])
        self.registers[register] = stored

    def active(self, values):
        return values if self.mask is None else values[self.mask]

    def active_lanes(self):
        """In one block. Collective instructions have the same in all."""
        return LANES if self.mask is None else LANES[self.mask[:32]]

    def global_addresses(self, address):
        return self.read(address.base, U64).view("i8") + address.offset

    def shared_addresses(self, address):
        return (self.read(address.base, U32) + np.uint32(address.offset % 2**32)).astype("i8")

    def shared_cells(self, address, size):
        """Of the active lanes."""
        blocks = self.active(self.batch.block_of_lane)
        return self.batch.shared.locate(blocks, self.active(self.shared_addresses(address)), size)

    def of_leader(self, values):
        """[blocks]: what the first active lane of each holds."""
        return values[self.active_lanes()[0] :: 32]

    def uniform(self, operand, type_=U32):
        return int(same_in_every_block(self.of_leader(self.read(operand, type_))))

    def uniform_address(self, address):
        return (self.uniform(address.base) + address.offset) % 2**32
