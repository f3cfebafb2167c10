"""sm100's `tcgen05`: a tensor core with memory of its own, whose work is done when an mbarrier is waited for."""

import re

import numpy as np

from tests.support.ptx.faults import Fault, require
from tests.support.ptx.formats import PRED, TYPES, U8, U32
from tests.support.ptx.instructions.barriers import MBarrier, ignore, mbarrier_at
from tests.support.ptx.instructions.matrices import SharedMatrix, added, numbers, scaled
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.machine import LANES
from tests.support.ptx.memory import POISON
from tests.support.ptx.parser import Address

ROWS, COLUMNS = 128, 512
COMMON = "cta_group sync aligned shared"
_GROUP, _THREAD = np.divmod(LANES, 4)
# The number of a register -> the row and column that each lane moves.
LAYOUTS = {
    "32x32b": lambda number: (LANES, number),
    "16x32bx2": lambda number: (LANES % 16, number),
    "16x64b": lambda number: (_GROUP + LANES % 2 * 8, LANES // 2 % 2 + 2 * number),
    "16x128b": lambda number: (_GROUP + number % 2 * 8, _THREAD + number // 2 * 4),
    "16x256b": lambda number: (_GROUP + number // 2 % 2 * 8, 2 * _THREAD + number % 2 + number // 4 * 8),
}
# By the instruction's kind, and then by the number in its descriptor.
OPERAND_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": {0: "e4m3", 5: "e2m1"},
    "mxf8f6f4": {0: "e4m3", 5: "e2m1"},
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
SUM_TYPES = ("f16", "f32", "s32")


class TensorCore:
    def __init__(self, blocks):
        self.memory = np.full((blocks, ROWS, 4 * COLUMNS), POISON, "u1").view("u4")
        self.allocated_columns = 0
        # Functions that do the work, and the mbarriers that hear of all before them.
        self.queue = []

    def work_until(self, barrier, phase):
        while barrier.phase == phase and any(entry is barrier for entry in self.queue):
            entry = self.queue.pop(0)
            if isinstance(entry, MBarrier):
                entry.count(arrivals=1)
            else:
                entry()

    def region(self, address, rows, columns):
        """An index of `memory`. A matrix of 64 rows takes half of each warp's 32."""
        top, left = divmod(address, 1 << 16)
        if left + columns > self.allocated_columns:
            raise Fault("tensor memory access out of bounds")
        row = np.arange(rows)
        return slice(None), top + (row if rows == ROWS else row % 16 + row // 16 * 32), slice(left, left + columns)


for _name in ("wait", "fence", "dealloc", "relinquish_alloc_permit"):
    instruction(f"tcgen05.{_name}", modifiers=COMMON)(ignore)


@instruction("tcgen05.alloc", modifiers=COMMON, collective=True)
def allocate(opcode):
    def execute(warp, address, columns):
        batch = warp.batch
        core = batch.tensor_core = batch.tensor_core or TensorCore(batch.blocks)
        cells = warp.shared_cells(address, 4)
        batch.shared.write(warp.number, cells, np.full((len(cells), 1), core.allocated_columns, "u4").view("u1"))
        core.allocated_columns += warp.uniform(columns)
        if core.allocated_columns > COLUMNS:
            raise Fault("out of tensor memory")

    return execute


def _places(warp, opcode, address, count, half_offset):
    """[registers, 32] rows and columns. Packed, a register holds the low halves of its column and the next."""
    is_packed = "pack" in opcode.text
    top, left = divmod(warp.uniform_address(address), 1 << 16)
    rows, columns = opcode.choice(LAYOUTS)(np.arange(count)[:, None])
    rows, columns = np.broadcast_arrays(top + rows, left + (columns << is_packed) + LANES // 16 * half_offset)
    if (rows // 32 != warp.number % 4).any() or columns.max() + is_packed >= warp.batch.tensor_core.allocated_columns:
        raise Fault("tensor memory access out of bounds")
    return rows, columns


@instruction("tcgen05.ld", modifiers=f"{COMMON} SHAPE pack", collective=True)
def load(opcode):
    def execute(warp, results, address, half_offset=0):
        memory = warp.batch.tensor_core.memory
        rows, columns = _places(warp, opcode, address, len(results), half_offset)
        words = memory[:, rows, columns]
        if "pack" in opcode.modifiers:
            words = words & 0xFFFF | memory[:, rows, columns + 1] << 16
        by_register = np.ascontiguousarray(words.swapaxes(0, 1)).reshape(len(results), -1)
        warp.registers.update(zip(results, by_register, strict=True))

    return execute


@instruction("tcgen05.st", modifiers=f"{COMMON} SHAPE unpack", collective=True)
def store(opcode):
    def execute(warp, address, *operands):
        *half_offset, sources = operands
        memory = warp.batch.tensor_core.memory
        rows, columns = _places(warp, opcode, address, len(sources), sum(half_offset))
        words = np.array([warp.read(source, U32) for source in sources]).reshape(len(sources), -1, 32).swapaxes(0, 1)
        if "unpack" in opcode.modifiers:
            memory[:, rows, columns + 1] = words >> 16
            words = words & 0xFFFF
        memory[:, rows, columns] = words

    return execute


@instruction("tcgen05.commit", modifiers=f"{COMMON} mbarrier", collective=True)
def commit(opcode):
    return lambda warp, address: warp.batch.tensor_core.queue.append(mbarrier_at(warp, address))


@instruction("tcgen05.cp", modifiers=f"{COMMON} 32x128b warpx4", collective=True)
def copy_scales(opcode):
    def execute(warp, address, descriptor):
        core = warp.batch.tensor_core
        target = core.region(warp.uniform_address(address), ROWS, 4)
        source = SharedMatrix(warp, descriptor, range(32), U8, depth_bytes=16)

        def finish():
            core.memory[target] = np.tile(warp.batch.shared.peek(source.cells[:, :, 0], 16).view("u4"), (1, 4, 1))

        core.queue.append(finish)

    return execute


@instruction("tcgen05.mma", modifiers=f"{COMMON} kind block_scale block32 scale_vec", collective=True)
def multiply(opcode):
    require("cta_group::1" in opcode.text, opcode.text)
    kind = re.search(r"kind::(\w+)", opcode.text)[1]
    type_names = OPERAND_TYPES[kind]

    def execute(warp, result, a, b, descriptor, *others):
        *scale_addresses, keeps_sums = others
        core, word = warp.batch.tensor_core, warp.uniform(descriptor)

        def field(start, bits):
            return word >> start & (2**bits - 1)

        require(len(warp.active_lanes()) == 1, "a product issued by several lanes")
        require(not field(2, 1) and not field(13, 2), "a sparse or negated operand")
        require({field(7, 3), field(10, 3)} <= type_names.keys(), f"the operands' types in {word:#x}")
        left_type, right_type = (TYPES[type_names[field(start, 3)]] for start in (7, 10))
        rows, columns = 128 * field(27, 2) if scale_addresses else 16 * field(24, 5), 8 * field(17, 6)
        sum_type = TYPES["f32" if scale_addresses else SUM_TYPES[field(4, 2)]]
        target = core.region(warp.uniform_address(result), rows, columns)
        if isinstance(a, Address):
            left = core.region(warp.uniform_address(a), rows, 8)
        else:
            left = SharedMatrix(warp, a, range(rows), left_type, field(15, 1))
        right = SharedMatrix(warp, b, range(columns), right_type, field(16, 1))
        scale_columns = [warp.uniform_address(address) & 0xFFFF for address in scale_addresses]
        keeps = warp.uniform(keeps_sums, PRED)

        def read(matrix):
            if not isinstance(matrix, SharedMatrix):
                return numbers(core.memory[matrix], left_type)
            pieces = warp.batch.shared.peek(matrix.cells, 16)
            # Where FP4 may meet FP8, it fills only the first half of every 16 bytes.
            is_padded = kind.endswith("f8f6f4") and matrix.type.element == "e2m1"
            return matrix.numbers(pieces[..., :8] if is_padded else pieces)

        def finish():
            matrices = read(left), read(right)
            if scale_columns:
                matrices = map(_with_scales, (core, core), matrices, scale_columns, (field(29, 2), field(4, 2)))
            first, second = matrices
            sums = core.memory[target].astype(f"u{sum_type.bits // 8}", order="C") if keeps else None
            core.memory[target] = added(first @ second.swapaxes(1, 2), sums, sum_type)

        core.queue.append(finish)

    return execute


def _with_scales(core, matrix, column, first_byte):
    row = np.arange(matrix.shape[1])
    words = np.ascontiguousarray(core.memory[:, row % 32, column + row // 32])
    return scaled(matrix, words[..., None].view("u1")[..., first_byte : first_byte + matrix.shape[2] // 32])
