"""Launch a matmul kernel with the tiling that is fastest on this card. Their times are kept on disk."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.errors import RunError
from dqc.io.cache import Cache
from dqc.kernels import probation
from dqc.kernels.gpu import launch
from dqc.kernels.gpu.launch import Call, Card
from dqc.kernels.probation import versions

logger = logging.getLogger(__name__)

# What one thread block may have on an A100, and on an H100 or B200. Consumer cards offer 99 kB.
A100, LARGE_CARD = 163 << 10, 227 << 10
# A tuning serves all row counts up to its class. Past the last, every tiling fills the card many times over.
SIZE_CLASSES = tuple(1 << bits for bits in range(4, 14))
_tunings: dict[str, Tiling] = {}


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


class _Unusable(Exception):
    """A tiling failed its trial."""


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
    card, name = launch.card_of(out.device), kernel.fn.__name__
    fitting = [tiling for tiling in tilings if tiling.needs <= card.shared_bytes]

    def bound(tiling: Tiling) -> Call:
        return launch.bind(kernel, tiling.grid(rows, channels, card), arguments, constants | tiling.constants())

    def timed(tiling: Tiling) -> float:
        # `compile_blocks` sets this for `forbid_recompiles`. A CUDA graph that is being recorded cannot be timed.
        if torch._dynamo.config.error_on_recompile or (out.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise RunError(
                f"The kernel {name} would have to be tuned for {rows} rows and {channels} channels, "
                "which is forbidden here. Call dqc.warm_up first: it tunes for every size."
            )
        times: list[float] = []
        label = f"{name} in tiles of {tiling.rows}×{tiling.channels}"
        if fault := probation.fault_of(label, out.device, lambda: times.append(seconds(bound(tiling), arguments))):
            raise _Unusable(f"The kernel {label} is left out: {fault.text}.")
        return times[0]

    if len(fitting) == 1:
        return bound(fitting[0])
    size_class = next((size for size in SIZE_CLASSES if rows <= size), SIZE_CLASSES[-1])
    operands = [argument.dtype if isinstance(argument, Tensor) else argument for argument in (out, channels, *others)]
    key = card, versions(out.device), name, fitting, size_class, operands, constants
    if repr(key) not in _tunings:
        _tunings[repr(key)] = _tune(key, fitting, timed)
    return bound(_tunings[repr(key)])


def _tune(key: Any, tilings: list[Tiling], timed: Callable[[Tiling], float]) -> Tiling:
    """Only times are kept, so the next start tries again a tiling whose fault may have passed."""
    times, faults = {}, []
    with probation.paused():  # Another process may hold the cache's lock for long.
        for tiling in tilings:
            try:
                times[tiling] = Cache.named("tunings").remember((key, tiling), partial(timed, tiling))
            except _Unusable as fault:
                faults.append(str(fault))
    if not times:
        raise RunError(f"{faults[0]} No other tiling of it runs either.")
    for text in faults:
        logger.warning("%s", text)
    return min(times, key=times.__getitem__)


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
