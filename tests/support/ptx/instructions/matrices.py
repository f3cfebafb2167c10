"""The tensor cores' `mma` and `wgmma`. Matrices are [blocks, rows, depth], and a product is left × rightᵀ.

Lane 4g + t holds parts of rows g and g + 8. A `wgmma` reads shared memory and adds to its sums when it is waited for.
"""

import re
from functools import lru_cache

import numpy as np

from tests.support.ptx.faults import require
from tests.support.ptx.formats import PRED, U64, decode, encode
from tests.support.ptx.instructions.table import instruction
from tests.support.ptx.memory import swizzle

# Every matrix instruction takes so many bytes of each row.
DEPTH_BYTES = 32
SWIZZLE_WIDTHS = (0, 128, 64, 32)


def numbers(data, type_):
    """From bytes on the last axis. FP32 holds the sums of one integer instruction exactly."""
    return decode(np.ascontiguousarray(data).view(type_.dtype), type_).astype("f4", copy=False)


def scaled(matrix, exponents):
    """Each E8M0 scale on the last axis covers an equal part of its row."""
    scales = np.where(exponents == 255, np.nan, np.exp2(exponents - 127.0))
    return matrix * scales.repeat(matrix.shape[-1] // exponents.shape[-1], -1)


def added(product, sums, type_):
    """The bits of product + sums, where `sums` holds bits too, or is None."""
    if type_.is_float:
        return encode(product if sums is None else product + decode(sums.view(type_.dtype), type_), type_)
    whole = product.astype("i4").view("u4")
    return whole if sums is None else whole + sums


class SharedMatrix:
    """What a matrix descriptor points at."""

    def __init__(self, warp, descriptor, rows, type_, is_transposed=False, depth_bytes=DEPTH_BYTES):
        self.type, self.is_transposed = type_, is_transposed
        element_bytes = type_.dtype.itemsize if is_transposed else None
        addresses = _addresses(warp.uniform(descriptor, U64), rows, element_bytes, depth_bytes)
        self.cells = warp.batch.shared.locate(warp.batch.block_numbers[:, :, None], addresses, 16)
        warp.batch.shared.check_written(warp.number, self.cells, 16)

    def numbers(self, pieces):
        """From the bytes of its cells."""
        matrix = numbers(pieces.reshape(*self.cells.shape[:2], -1), self.type)
        return matrix.swapaxes(1, 2) if self.is_transposed else matrix


@lru_cache(maxsize=1024)
def _addresses(descriptor, rows, transposed_element_bytes, depth_bytes):
    """Of pieces of 16 bytes: [rows, pieces], or [depth, pieces] for a transposed matrix."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = SWIZZLE_WIDTHS[descriptor >> 62]
    require(not descriptor >> 49 & 7, "a descriptor with a base offset")
    if transposed_element_bytes:
        require(width, "a transposed matrix that is not swizzled")
        depth = np.arange(depth_bytes // transposed_element_bytes)[:, None]
        byte = np.arange(rows.start * transposed_element_bytes, rows.stop * transposed_element_bytes, 16)
        offsets = depth // 8 * stride + depth % 8 * width + byte // width * leading + byte % width
    else:
        row, byte = np.array(rows)[:, None], np.arange(0, depth_bytes, 16)
        offsets = row // 8 * stride + (row % 8 * width + byte if width else row % 8 * 16 + byte // 16 * leading)
    return swizzle(start + offsets, width)


def _fragment(warp, registers, row_groups, type_):
    """[blocks, 8 × row_groups, depth]. Registers go down the groups of 8 rows first, and then along the depth."""
    words = np.array([warp.registers[register] for register in registers]).astype("u4", copy=False)
    by_row = words.reshape(-1, row_groups, warp.batch.blocks, 8, 4).transpose(2, 1, 3, 0, 4)
    return numbers(np.ascontiguousarray(by_row).reshape(warp.batch.blocks, 8 * row_groups, -1), type_)


def _accumulate(warp, results, addends, product, type_):
    """Each lane holds two neighbours from every 8 columns, in one register if they are FP16."""
    tiles = product.reshape(warp.batch.blocks, 2, 8, -1, 4, 2)
    order = (3, 1, 0, 2, 4, 5) if type_.bits == 16 else (3, 1, 5, 0, 2, 4)
    by_register = np.ascontiguousarray(tiles.transpose(order)).reshape(len(results), -1)
    sums = addends and np.array([warp.registers[addend] for addend in addends]).astype("u4", copy=False)
    warp.registers.update(zip(results, added(by_register, sums, type_).view("u4"), strict=True))


@instruction("mma.sync.aligned", modifiers="SHAPE row col satfinite kind block_scale scale_vec ue8m0", collective=True)
def multiply(opcode):
    sum_type, left_type, right_type = opcode.types[:3]
    require(opcode.modifiers[0].startswith("m16n8"), opcode.text)
    scales_a_row = int(re.search(r"scale_vec::(\d)", opcode.text)[1]) if "block_scale" in opcode.modifiers else 0

    def scale_bytes(warp, register, byte):
        """[blocks, g, t, scales]"""
        first = warp.uniform(byte, U64) & 0xFFFF
        data = warp.read_bytes(register if isinstance(register, list) else [register])
        return data.reshape(-1, 8, 4, 4)[..., first : first + scales_a_row]

    def execute(warp, results, a, b, addends, *scaling):
        left, right = _fragment(warp, a, 2, left_type), _fragment(warp, b, 1, right_type)
        if scaling:
            left_scales, (left_byte, left_pair), right_scales, (right_byte, right_lane) = scaling
            pair = scale_bytes(warp, left_scales, left_byte)[:, :, 2 * left_pair : 2 * left_pair + 2]
            left = scaled(left, pair.swapaxes(1, 2).reshape(-1, 16, scales_a_row))
            right = scaled(right, scale_bytes(warp, right_scales, right_byte)[:, :, right_lane])
        _accumulate(warp, results, addends, left @ right.swapaxes(1, 2), sum_type)

    return execute


@instruction("wgmma.mma_async.sync.aligned", modifiers="SHAPE satfinite", collective=True)
def multiply_async(opcode):
    sum_type, left_type, right_type = opcode.types
    columns = int(re.search(r"n(\d+)k", opcode.text)[1])

    def execute(warp, results, a, b, keeps_sums, *flags):
        require(all(sign == 1 for sign in flags[:2]), "a negated operand")
        *_, is_left_transposed, is_right_transposed = 0, 0, *flags[2:]
        if isinstance(a, list):
            left = _fragment(warp, a, 2, left_type)
        else:
            top = 16 * (warp.number % 4)
            left = SharedMatrix(warp, a, range(top, top + 16), left_type, is_left_transposed)
        right = SharedMatrix(warp, b, range(columns), right_type, is_right_transposed)
        addends = results if warp.uniform(keeps_sums, PRED) else None

        def read(matrix):
            if isinstance(matrix, SharedMatrix):
                return matrix.numbers(warp.batch.shared.read(warp.number, matrix.cells, 16))
            return matrix

        def finish():
            _accumulate(warp, results, addends, read(left) @ read(right).swapaxes(1, 2), sum_type)

        warp.products.open.append(finish)

    return execute


@instruction("wgmma.fence.sync.aligned")
def fence(opcode):
    return lambda warp: None


@instruction("wgmma.commit_group.sync.aligned", collective=True)
def commit(opcode):
    return lambda warp: warp.products.commit()


@instruction("wgmma.wait_group.sync.aligned", collective=True)
def wait(opcode):
    return lambda warp, groups_left: warp.products.wait(groups_left)


def with_implied_waits(steps):
    """Triton adds FP8 sums before their commit, and unpacks FP16 sums before their wait. ptxas then puts in a wait."""
    products = [step.instruction for step in steps if step.instruction.opcode.startswith("wgmma.mma_async")]
    sums = {register for product in products for register in product.operands[0]}

    def with_wait(step):
        opcode, operands = step.instruction.opcode, step.instruction.operands
        unpacks = opcode.startswith("mov") and isinstance(operands[0], list) and isinstance(operands[1], tuple)
        if not (unpacks or opcode.startswith("add")) or sums.isdisjoint(operands[1:]):
            return step

        def execute(warp, *operands):
            if unpacks or warp.products.open:
                warp.products.finish_all()
            step.execute(warp, *operands)

        return step._replace(execute=execute)

    return [with_wait(step) for step in steps] if sums else steps
