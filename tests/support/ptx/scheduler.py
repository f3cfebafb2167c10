"""Run a grid. Each warp runs until it must wait, so warps drift as far apart as the kernel's barriers allow."""

import struct
from math import prod

import numpy as np

from tests.support.ptx.faults import Fault, require
from tests.support.ptx.instructions import steps_of
from tests.support.ptx.machine import LANES, Batch, Diverged, Warp, same_in_every_block
from tests.support.ptx.memory import GlobalMemory
from tests.support.ptx.parser import Register

MOST_BLOCKS = 128
BATCH_BYTES = 64 << 20


def run(program, grid, shared_bytes, arguments, reverse_warps=False, last_blocks=None):
    """Arguments are CPU tensors, numbers or None, one for each of the program's parameters."""
    memory = GlobalMemory(argument for argument in arguments if hasattr(argument, "data_ptr"))
    parameters = {
        register: _bits_of(argument, type_name)
        for (register, type_name), argument in zip(program.parameters, arguments, strict=True)
    }
    steps = steps_of(program)
    blocks = np.arange(prod(grid))[-(last_blocks or 0) :]
    # Nearly every instruction fills a register of its own.
    bytes_a_block = 128 * program.warps * len(steps) + 3 * shared_bytes
    batch_size = min(max(BATCH_BYTES // bytes_a_block, 1), MOST_BLOCKS)
    waiting = [blocks[start : start + batch_size] for start in range(0, len(blocks), batch_size)]
    while waiting:
        blocks = waiting.pop()
        batch = Batch(len(blocks), program.warps, shared_bytes, memory)
        warps = [_new_warp(batch, number, blocks, grid, parameters) for number in range(program.warps)]
        try:
            with np.errstate(all="ignore"):
                _run_warps(warps[::-1] if reverse_warps else warps, steps)
        except Diverged as divergence:
            memory.roll_back()
            waiting += [blocks[divergence.groups == group] for group in set(divergence.groups)]
        memory.commit()


def _bits_of(argument, type_name):
    if hasattr(argument, "data_ptr"):
        return argument.data_ptr()
    if isinstance(argument, float):
        require(type_name[1:] in ("32", "64"), f"a float parameter of type {type_name}")
        return int.from_bytes(struct.pack("<d" if type_name[1:] == "64" else "<f", argument), "little")
    return int(argument or 0) % 2**64


def _new_warp(batch, number, blocks, grid, parameters):
    warp = Warp(batch, number)
    specials = {"%laneid": LANES, "%warpid": number, "%tid.x": 32 * number + LANES, "%tid.y": 0, "%tid.z": 0}
    for axis, index, size in zip("xyz", np.unravel_index(blocks, grid, order="F"), grid, strict=True):
        specials |= {f"%ctaid.{axis}": index[:, None], f"%nctaid.{axis}": size}
    for name, values in specials.items():
        warp.registers[Register(name, 32)] = np.full((batch.blocks, 32), values, "u4").ravel()
    for register, bits in parameters.items():
        warp.registers[register] = warp.registers[bits]
    return warp


def _run_warps(warps, steps):
    running = [_run_warp(warp, steps) for warp in warps]
    while running:
        progress = [next(warp, None) for warp in running]
        if all(has_moved is False for has_moved in progress):
            raise Fault("deadlock")
        running = [warp for warp, has_moved in zip(running, progress, strict=True) if has_moved is not None]


def _run_warp(warp, steps):
    """Yields whenever it must wait: whether it has moved since the last time."""
    # Lanes that branched apart, by where they are. The earliest go first, and so catch up with the others.
    paths = {0: None}
    while paths:
        position = min(paths)
        lanes = paths.pop(position)
        while True:
            instruction, execute, is_collective = steps[position]
            position += 1
            mask = lanes if instruction.guard is None else _among(lanes, warp.registers[instruction.guard])
            if mask is NOBODY:
                pass
            elif execute is None:
                if instruction.operands:  # A branch has a target, and a return has none.
                    _join(paths, instruction.operands[0], mask)
                if mask is not None and (others := _among(lanes, ~mask)) is not NOBODY:
                    _join(paths, position, others)
                break
            else:
                warp.mask = mask
                try:
                    if is_collective and mask is not None:
                        same_in_every_block(mask.reshape(-1, 32))
                    has_moved = True
                    while execute(warp, *instruction.operands):
                        yield has_moved
                        has_moved = False
                except Exception as error:
                    error.add_note(f"at: {' '.join(instruction.text.split())[:200]}")
                    raise
            if position in paths:
                _join(paths, position, lanes)
                break
    if warp.bulk_stores:
        raise Fault("a TMA store is still reading at the end")


# A set of lanes is a mask, None for all of them, or this.
NOBODY = object()


def _among(lanes, chosen):
    return _simplified(chosen if lanes is None else lanes & chosen)


def _join(paths, position, lanes):
    paths[position] = _simplified(paths[position] | lanes) if position in paths else lanes


def _simplified(mask):
    count = np.count_nonzero(mask)
    if count == 0:
        return NOBODY
    return None if count == len(mask) else mask
