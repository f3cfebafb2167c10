"""Loads, stores and atomics that complete at once."""

import numpy as np

from tests.support.ptx.faults import require
from tests.support.ptx.instructions.table import instruction

ACCESS = "global shared v2 v4 v8 nc ca cg cs wb wt L1 L2 volatile relaxed acquire release acq_rel gpu cta sys"
ATOMICS = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or, "exch": lambda old, new: new}


def _vector(operand):
    return operand if isinstance(operand, list) else [operand]


@instruction("ld.param")
def load_parameter(opcode):
    return lambda warp, result, address: warp.write(result, warp.read(address.base, opcode.types[0]))


@instruction("ld", modifiers=ACCESS)
def load(opcode):
    type_, is_shared = opcode.types[0], "shared" in opcode.modifiers

    def execute(warp, results, address, cache_policy=None):
        registers = _vector(results)
        size = len(registers) * type_.bits // 8
        if is_shared:
            data = warp.batch.shared.read(warp.number, warp.shared_cells(address, size), size)
        else:
            data = warp.batch.global_memory.read(warp.active(warp.global_addresses(address)), size)
        if warp.mask is not None:
            data, loaded = np.zeros((len(warp.mask), size), "u1"), data
            data[warp.mask] = loaded
        for register, values in zip(registers, data.view(type_.dtype).T.copy(), strict=True):
            warp.write(register, values)

    return execute


@instruction("st", modifiers=ACCESS)
def store(opcode):
    type_, is_shared = opcode.types[0], "shared" in opcode.modifiers

    def execute(warp, address, sources, cache_policy=None):
        data = warp.active(warp.read_bytes(_vector(sources), type_))
        if is_shared:
            warp.batch.shared.write(warp.number, warp.shared_cells(address, data.shape[1]), data)
        else:
            warp.batch.global_memory.write(warp.active(warp.global_addresses(address)), data)

    return execute


@instruction("atom", modifiers=f"global relaxed acquire release acq_rel gpu cta sys {' '.join(ATOMICS)}")
def atomic(opcode):
    type_, combine = opcode.types[0], opcode.choice(ATOMICS)
    require(type_.bits == 8 * type_.dtype.itemsize >= 32, opcode.text)

    def execute(warp, result, address, source):
        memory, addresses, values = warp.batch.global_memory, warp.global_addresses(address), warp.read(source, type_)
        found = np.zeros_like(values)
        for lane in warp.active(np.arange(len(values)))[:, None]:
            found[lane] = memory.read(addresses[lane], type_.bits // 8).view(type_.dtype)[0]
            memory.write(addresses[lane], combine(found[lane], values[lane])[None].view("u1"))
        warp.write(result, found)

    return execute


def _matrix_cells(warp, address, count):
    """Each of the first 8 × count lanes gives the address of a row of 16 bytes."""
    addresses = warp.shared_addresses(address).reshape(-1, 32)[:, : 8 * count]
    return warp.batch.shared.locate(warp.batch.block_numbers, addresses, 16)


@instruction("ldmatrix.sync.aligned", modifiers="m8n8 m16n16 x1 x2 x4 trans shared", collective=True)
def load_matrices(opcode):
    def execute(warp, results, address):
        registers, blocks = _vector(results), warp.batch.blocks
        rows = warp.batch.shared.read(warp.number, _matrix_cells(warp, address, len(registers)), 16)
        if "m16n16" in opcode.modifiers:  # Of bytes, and always transposed.
            rows = rows.reshape(blocks, -1, 16, 16).swapaxes(2, 3).copy()
        elif "trans" in opcode.modifiers:
            rows = rows.view("u2").reshape(blocks, -1, 8, 8).swapaxes(2, 3).copy()
        words = rows.view("u4").reshape(blocks, -1, 32).swapaxes(0, 1).reshape(len(registers), -1)
        for register, values in zip(registers, words, strict=True):
            warp.write(register, values)

    return execute


@instruction("stmatrix.sync.aligned", modifiers="m8n8 x1 x2 x4 trans shared", collective=True)
def store_matrices(opcode):
    def execute(warp, address, sources):
        registers, blocks = _vector(sources), warp.batch.blocks
        words = np.array([warp.read(register, opcode.types[0]._replace(bits=32)) for register in registers])
        matrices = words.reshape(len(registers), blocks, 8, 8).swapaxes(0, 1)
        if "trans" in opcode.modifiers:
            matrices = matrices.swapaxes(2, 3)
        rows = np.ascontiguousarray(matrices).view("u1").reshape(blocks, -1, 16)
        warp.batch.shared.write(warp.number, _matrix_cells(warp, address, len(registers)), rows)

    return execute
