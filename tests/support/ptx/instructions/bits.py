"""Instructions that move and combine bits."""

import numpy as np

from tests.support.ptx.formats import TYPES, U32, U64
from tests.support.ptx.instructions.arithmetic import lanewise
from tests.support.ptx.instructions.table import instruction

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@instruction(*LOGIC)
def logic(opcode):
    return lanewise(LOGIC[opcode.name], opcode.types[0])


@instruction("mov", "cvta", modifiers="to global shared")
def move(opcode):
    """It also packs and unpacks vectors. Generic addresses are those of their own space."""
    type_ = opcode.types[0]

    def execute(warp, result, source):
        if isinstance(source, list):
            packed = warp.read_bytes(source, TYPES[f"b{type_.bits // len(source)}"])
            values = packed.view(type_.dtype).ravel()
        else:
            values = warp.read(source, type_)
        if isinstance(result, list):
            parts = values.view(f"u{type_.bits // 8 // len(result)}").reshape(-1, len(result))
            for register, part in zip(result, parts.T.copy(), strict=True):
                warp.write(register, part)
        else:
            warp.write(result, values)

    return execute


@instruction("shl", "shr")
def shift(opcode):
    """As in NumPy, a shift past the width leaves zeros, or the sign."""
    type_ = opcode.types[0]
    function = np.left_shift if opcode.name == "shl" else np.right_shift

    def execute(warp, result, source, distance):
        if type(distance) is int:
            places = min(distance, type_.bits)
        else:
            places = np.minimum(warp.read(distance, U32), type_.bits).astype(type_.dtype)
        warp.write(result, function(warp.read(source, type_), places))

    return execute


@instruction("shf", modifiers="l r wrap clamp")
def funnel_shift(opcode):
    def execute(warp, result, low, high, distance):
        places = warp.read(distance, U32)
        places = places & 31 if "wrap" in opcode.modifiers else np.minimum(places, 32)
        joined = warp.read_bytes([low, high]).view(U64.dtype).ravel()
        warp.write(result, joined << places >> 32 if "l" in opcode.modifiers else joined >> places)

    return execute


@instruction("bfe")
def extract_field(opcode):
    type_ = opcode.types[0]

    def execute(warp, result, source, start, length):
        first, count = ((warp.read(operand, U32) & 255).astype("i8") for operand in (start, length))
        count = np.minimum(count, np.maximum(type_.bits - first, 0))
        at_top = warp.read(source, type_) << np.maximum(type_.bits - first - count, 0).astype(type_.dtype)
        warp.write(result, np.where(count > 0, at_top >> (type_.bits - count).astype(type_.dtype), 0))

    return execute


@instruction("bfi")
def insert_field(opcode):
    type_ = opcode.types[0]

    def execute(warp, result, field, source, start, length):
        first, count = ((warp.read(operand, U32) & 255).astype(type_.dtype) for operand in (start, length))
        mask = ((1 << count) - 1) << first
        warp.write(result, warp.read(source, type_) & ~mask | warp.read(field, type_) << first & mask)

    return execute


@instruction("prmt")
def permute_bytes(opcode):
    def execute(warp, result, low, high, selector):
        source = warp.read_bytes([low, high])
        if type(selector) is int and not selector & 0x8888:  # The usual case, and much quicker.
            chosen = source[:, [selector >> shift & 7 for shift in (0, 4, 8, 12)]]
        else:
            nibbles = warp.read(selector, U32)[:, None] >> np.arange(0, 16, 4) & 15
            chosen = np.take_along_axis(source, nibbles & 7, 1)
            chosen = np.where(nibbles & 8, (chosen >> 7) * 255, chosen)  # The top bit asks for the byte's sign.
        warp.write(result, np.ascontiguousarray(chosen).view("u4").ravel())

    return execute


@instruction("lop3")
def truth_table(opcode):
    def execute(warp, result, *operands):
        a, b, c = (warp.read(source, U32) for source in operands[:3])
        combined = np.zeros_like(a)
        for row in range(8):
            if operands[3] >> row & 1:
                combined |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        warp.write(result, combined)

    return execute


@instruction("popc")
def count_ones(opcode):
    return lanewise(np.bitwise_count, opcode.types[0])
