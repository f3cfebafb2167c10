"""Launch a matmul kernel with the tiling that is fastest on this card. Tunings are made once, and kept on disk."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.errors import RunError
from dqc.io.cache import Cache
from dqc.kernels.gpu import launch
from dqc.kernels.gpu.launch import Call, Card

# What one thread block may have on an A100, and on an H100 or B200. Consumer cards offer 99 kB.
A100, LARGE_CARD = 163 << 10, 227 << 10
# A tuning serves all row counts up to its class. Past the last, every tiling fills the card many times over.
SIZE_CLASSES = tuple(1 << bits for bits in range(4, 14))
_tunings: dict[str, int] = {}


class Tiling(NamedTuple):
    """A kernel's depth step is not tuned: it fixes the order of the sums, so every tiling gives the same bits."""

    rows: int
    channels: int
    warps: int
    stages: int
    # Bytes of shared memory that a card must offer. tests/kernels/test_ahead_of_time.py holds each to its figure.
    needs: int = 0
    # For a persistent kernel, how many of its programs each multiprocessor holds. At 0, each tile gets a program.
    residents: int = 0

    def grid(self, rows: int, channels: int, card: Card) -> tuple[int]:
        tiles = triton.cdiv(rows, self.rows) * triton.cdiv(channels, self.channels)
        return (min(tiles, self.residents * card.multiprocessors) if self.residents else tiles,)

    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "CHANNELS": self.channels, "num_warps": self.warps, "num_stages": self.stages}


def launch_matmul(
    kernel: Any, tilings: tuple[Tiling, ...], out: Tensor, depth: int, *arguments: Any, **constants: Any
) -> None:
    """The kernel takes (out, rows, channels, depth, *arguments), and the constants ROWS and CHANNELS."""
    rows, channels = out.shape
    kind = (kernel.fn, tilings, rows, channels, depth, *constants.values(), *launch.kinds_of(out, *arguments))
    launch.run(kind, partial(fastest, kernel, tilings, constants), out, rows, channels, depth, *arguments)


def fastest(kernel: Any, tilings: tuple[Tiling, ...], constants: dict[str, Any], *arguments: Any) -> Call:
    """The kernel with its best tiling for arguments like these, which start with out, rows and channels."""
    out, rows, channels, *others = arguments
    card = launch.card_of(out.device)
    fitting = [tiling for tiling in tilings if tiling.needs <= card.shared_bytes]

    def bound(tiling: Tiling) -> Call:
        return launch.bind(kernel, tiling.grid(rows, channels, card), arguments, constants | tiling.constants())

    def tune() -> int:
        # `compile_blocks` sets this for `forbid_recompiles`. A CUDA graph that is being recorded cannot be timed.
        if torch._dynamo.config.error_on_recompile or (out.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise RunError(
                f"The kernel {kernel.fn.__name__} would have to be tuned for {rows} rows and {channels} channels, "
                "which is forbidden here. Call dqc.warm_up first: it tunes for every size."
            )
        times = [seconds(bound(tiling), arguments) for tiling in fitting]
        return times.index(min(times))

    if len(fitting) == 1 or card is launch.INTERPRETER:
        return bound(fitting[0])
    size_class = next((size for size in SIZE_CLASSES if rows <= size), SIZE_CLASSES[-1])
    operands = [argument.dtype if isinstance(argument, Tensor) else argument for argument in (out, channels, *others)]
    key = card, triton.__version__, kernel.fn.__name__, fitting, size_class, operands, constants
    if repr(key) not in _tunings:
        _tunings[repr(key)] = Cache.named("tunings").remember(key, tune)
    return bound(fitting[_tunings[repr(key)]])


def seconds(call: Call, arguments: tuple[Any, ...]) -> float:
    return triton.testing.do_bench(lambda: call(*arguments), warmup=2, rep=10, return_mode="median") / 1000


@triton.jit
def corner_of_tile(tile, rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """Its first row and channel. Tiles run down 8 rows of tiles before moving across, to share weights in L2."""
    per_band = 8 * tl.cdiv(channels, CHANNELS)
    top = tile // per_band * 8
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, 8)
    return (top + tile % per_band % height) * ROWS, tile % per_band // height * CHANNELS


@triton.jit
def tile_of_program(rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's row and channel indices, in 64 bits: a video's rows × features can pass 2^31."""
    row, channel = corner_of_tile(tl.program_id(0), rows, channels, ROWS, CHANNELS)
    return row.to(tl.int64) + tl.arange(0, ROWS), channel.to(tl.int64) + tl.arange(0, CHANNELS)
