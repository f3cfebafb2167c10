"""The bit-shift trellis code (after QTIP): which INT8 values a string of bits stands for. See docs/format.md.

Each weight adds `bits` bits, its symbol, to the string. Its value is looked up from a window of 11 bits that begins
with that symbol, so any weight decodes alone. All that is in this file is a part of the checkpoint format.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

WINDOW_BITS = 11
# A row is cut into rings of this many weights. A window that runs off a ring's end goes on at its start.
RING = 128
# Of u, u³, u⁹ and u³³ in the curve that turns evenly spaced numbers into normally distributed ones.
CURVE = (46, 17, 23, 41)
# Bits -> the odd number that scatters windows over the levels. Each is the best of all, on normal values.
MULTIPLIERS = {3: 263, 4: 125, 5: 67, 6: 611}


@dataclass(frozen=True)
class TrellisCode:
    bits: int

    @property
    def multiplier(self) -> int:
        return MULTIPLIERS[self.bits]

    @property
    def plain_multiplier(self) -> int:
        """For rows that are plainly rounded. It leaves a window's first symbol, and nothing of the others."""
        return 1 << (WINDOW_BITS - self.bits)

    @property
    def level_bits(self) -> int:
        return self.bits + 4

    @property
    def states(self) -> int:
        """A state is what one window shares with the next."""
        return 1 << (WINDOW_BITS - self.bits)

    def level_of(self, windows: Tensor, multiplier: Tensor | int) -> Tensor:
        return (windows * multiplier).bitwise_and_((1 << WINDOW_BITS) - 1) >> (WINDOW_BITS - self.level_bits)

    def levels(self, device: torch.device) -> Tensor:
        """INT8 [2, levels]: the value of each level in a trellis-coded row, and in a plainly rounded one."""
        return (_levels if torch.compiler.is_compiling() else _remembered_levels)(self.bits, device)

    def pack(self, symbols: Tensor) -> Tensor:
        """The low bits of [rows, columns] integers -> bytes, with the first column in the lowest bits."""
        rows, columns = symbols.shape
        eights = F.pad(symbols.to(torch.uint8) & ((1 << self.bits) - 1), (0, -columns % 8)).contiguous()
        words = eights.view(-1).view(torch.int64)
        # Close the gaps between pairs of symbols, then between pairs of pairs, then between the two halves.
        for count, lower in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
            words = words & lower | (words & ~lower) >> (count * (8 - self.bits))
        packed = words.view(torch.uint8).view(rows, -1, 8)[:, :, : self.bits].flatten(1)
        return packed[:, : -(-columns * self.bits // 8)].contiguous()

    def decode(self, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
        """INT8 [rows, columns], which `scales` multiply. A negative scale marks a row that is plainly rounded."""
        return torch.ops.dqc.trellis_decode(codes, scales, self.levels(codes.device), self.bits, columns)


# By the names that checkpoints use for them.
TRELLIS_CODES = {f"trellis{bits}": TrellisCode(bits) for bits in MULTIPLIERS}


def decode_in_torch(codes: Tensor, scales: Tensor, levels: Tensor, bits: int, columns: int) -> Tensor:
    code, column = TrellisCode(bits), torch.arange(columns, device=codes.device)
    padded, byte = F.pad(codes, (0, 1)).short(), column * bits // 8
    pairs = padded.index_select(1, byte) | padded.index_select(1, byte + 1) << 8
    symbols = pairs.bitwise_right_shift_((column * bits % 8).short()).bitwise_and_((1 << bits) - 1)
    first = column - column % RING
    following = first + (column + 1 - first) % (columns - first).clamp_max(RING)
    windows = symbols
    for _ in range(bits, WINDOW_BITS, bits):
        windows = symbols | windows.index_select(1, following) << bits
    is_plain = (scales < 0).int()
    multipliers = code.multiplier + is_plain * (code.plain_multiplier - code.multiplier)
    places = code.level_of(windows.int(), multipliers).add_(is_plain << code.level_bits)
    return levels.flatten().index_select(0, places.flatten()).view(places.shape)


# An operator, so that backends/trellis.py can give it a faster kernel for each device.
trellis_decode = torch.library.custom_op("dqc::trellis_decode", decode_in_torch, mutates_args=())
trellis_decode.register_fake(lambda codes, scales, levels, bits, columns: levels.new_empty(codes.shape[0], columns))


def _levels(bits: int, device: torch.device) -> Tensor:
    def times(a: Tensor, b: Tensor | int) -> Tensor:
        """In 16-bit fixed point, as a CPU's vector instructions do it."""
        return (a * b + (1 << 14)) >> 15

    count = 1 << (bits + 4)
    signed = (torch.arange(count, dtype=torch.int32, device=device) + count // 2) % count - count // 2
    u = (2 * signed + 1) * ((1 << 15) // count)
    u2 = times(u, u)
    u8 = times(u4 := times(u2, u2), u4)
    u32 = times(u16 := times(u8, u8), u16)
    slope = 256 * CURVE[0] + times(u2, 256 * CURVE[1]) + times(u8, 256 * CURVE[2]) + times(u32, 256 * CURVE[3])
    return torch.stack((times(times(u, slope), 128), signed >> 4)).to(torch.int8)


_remembered_levels = cache(_levels)
