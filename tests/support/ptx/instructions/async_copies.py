"""`cp.async` and TMA. A copy poisons its target when it is issued, and lands only when it is waited for."""

from typing import NamedTuple

import numpy as np

from tests.support.ptx.faults import Fault, require
from tests.support.ptx.formats import S32, U32
from tests.support.ptx.instructions.barriers import mbarrier_at
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.memory import POISON, swizzle

TENSOR_MAP_BYTES = 128
# The hardware's layout is not public. Here a field has a word of 64 bits for each of its dimensions.
FIRST_WORDS = {"global_address": 0, "box_dim": 1, "global_dim": 3, "global_stride": 5, "elemtype": 6, "swizzle_mode": 7}
# Those that Triton sets to the one value that is modelled.
FIXED_FIELDS = {"rank": 1, "element_stride": 1, "interleave_layout": 0, "fill_mode": 0}
ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 6: 2, 7: 4, 10: 2}
SWIZZLE_WIDTHS = (0, 32, 64, 128)


class TensorMap(NamedTuple):
    address: int
    box_columns: int
    box_rows: int
    columns: int
    rows: int
    row_stride: int
    element_type: int
    swizzle_mode: int


class Box(NamedTuple):
    """What one block copies, in pieces of 16 bytes."""

    cells: np.ndarray
    # Whether each lies in the tensor, and the global addresses of those that do.
    inside: np.ndarray
    addresses: np.ndarray


def _groups(warp, opcode):
    return warp.bulk_stores if "bulk" in opcode.name else warp.copies


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group", collective=True)
def commit(opcode):
    return lambda warp: _groups(warp, opcode).commit()


@instruction("cp.async.wait_group", "cp.async.bulk.wait_group", modifiers="read", collective=True)
def wait(opcode):
    return lambda warp, groups_left: _groups(warp, opcode).wait(groups_left)


@instruction("cp.async", modifiers="ca cg shared global L2")
def copy(opcode):
    def execute(warp, target, source, size, source_size=None):
        shared, cells = warp.batch.shared, warp.shared_cells(target, size)
        sizes = warp.active(warp.read(size if source_size is None else source_size, U32))
        is_read = sizes != 0
        require((sizes[is_read] == size).all(), "a copy of part of its size")
        data = np.zeros((len(cells), size), "u1")
        data[is_read] = warp.batch.global_memory.read(warp.active(warp.global_addresses(source))[is_read], size)
        shared.write(warp.number, cells, np.full_like(data, POISON))
        warp.copies.open.append(lambda: shared.write(warp.number, cells, data))

    return execute


def _tensor_map_cells(warp, address):
    words = warp.uniform_address(address) + np.arange(0, TENSOR_MAP_BYTES, 8)
    return warp.batch.shared.locate(warp.batch.block_numbers, words, 8)


@instruction(
    "tensormap.replace.tile", modifiers=" ".join([*FIRST_WORDS, *FIXED_FIELDS, "shared", "b1024"]), collective=True
)
def set_field(opcode):
    def execute(warp, address, *operands):
        *dimension, value = operands
        if (word := opcode.choice(FIRST_WORDS)) is None:
            require(warp.uniform(value) == opcode.choice(FIXED_FIELDS), f"{opcode.text} of {warp.uniform(value)}")
            return
        values = warp.of_leader(warp.read(value, opcode.types[0])).astype("u8")
        cells = _tensor_map_cells(warp, address)[:, word + sum(dimension)]
        warp.batch.shared.poke(cells, values[:, None].view("u1"))

    return execute


@instruction(
    "tensormap.cp_fenceproxy", modifiers="global shared tensormap release gpu sync aligned", collective=True
)  # fmt: skip
def publish_tensor_map(opcode):
    def execute(warp, target, source, size):
        starts = warp.of_leader(warp.global_addresses(target))
        if (starts % 64).any():
            raise Fault("misaligned address")
        addresses = starts[:, None] + np.arange(0, TENSOR_MAP_BYTES, 8)
        data = warp.batch.shared.peek(_tensor_map_cells(warp, source).ravel(), 8)
        warp.batch.global_memory.write(addresses.ravel(), data)

    return execute


def _boxes(warp, tensor, buffer):
    require(len(warp.active_lanes()) == 1, "a TMA copy by several lanes")
    start = warp.uniform_address(buffer)
    lefts, tops = (warp.of_leader(warp.read(coordinate, S32)).tolist() for coordinate in tensor.coordinates)
    for block, address in enumerate(warp.of_leader(warp.global_addresses(tensor))):
        words = warp.batch.global_memory.read(address + 8 * np.arange(len(TensorMap._fields)), 8)
        yield _box(warp.batch.shared, block, start, TensorMap(*words.view("i8").ravel().tolist()), lefts, tops)


def _box(shared, block, start, tensor, lefts, tops):
    element_bytes, width = ELEMENT_BYTES[tensor.element_type], SWIZZLE_WIDTHS[tensor.swizzle_mode]
    box_bytes, row_bytes, left = (count * element_bytes for count in (tensor.box_columns, tensor.columns, lefts[block]))
    if any(size % 16 for size in (tensor.address, tensor.row_stride, box_bytes, left)) or start % 128:
        raise Fault("misaligned for TMA")
    if max(tensor.box_columns, tensor.box_rows) > 256 or 0 < width < box_bytes:
        raise Fault("a box too large for TMA")
    require(row_bytes % 16 == 0, "a tensor whose rows end within 16 bytes")
    down, across = np.arange(tensor.box_rows)[:, None], np.arange(0, box_bytes, 16)
    row, byte = tops[block] + down, left + across
    inside = (row >= 0) & (row < tensor.rows) & (byte >= 0) & (byte < row_bytes)
    cells = shared.locate(block, swizzle(start + down * box_bytes + across, width), 16)
    return Box(cells, inside, (tensor.address + row * tensor.row_stride + byte)[inside])


@instruction("cp.async.bulk.tensor.2d.shared.global", modifiers="mbarrier cta_group", collective=True)
def load_box(opcode):
    def execute(warp, buffer, tensor, barrier):
        shared, boxes = warp.batch.shared, list(_boxes(warp, tensor, buffer))
        cells = np.array([box.cells for box in boxes])
        data = np.zeros((*cells.shape, 16), "u1")
        for block, box in enumerate(boxes):
            data[block][box.inside] = warp.batch.global_memory.read(box.addresses, 16)
        shared.hand_to_copy_engine(warp.number, cells, 16)

        def land():
            shared.poke(cells, data)
            return data[0].size

        mbarrier_at(warp, barrier).copies.append(land)

    return execute


@instruction("cp.async.bulk.tensor.2d.global.shared", modifiers="bulk_group", collective=True)
def store_box(opcode):
    def execute(warp, tensor, buffer):
        shared, boxes = warp.batch.shared, list(_boxes(warp, tensor, buffer))
        cells = np.concatenate([box.cells[box.inside] for box in boxes])
        addresses = np.concatenate([box.addresses for box in boxes])
        shared.read(warp.number, cells, 16)  # It may read at once, or as late as its wait.
        warp.bulk_stores.open.append(
            lambda: warp.batch.global_memory.write(addresses, shared.read(warp.number, cells, 16))
        )

    return execute
