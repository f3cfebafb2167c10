"""Launch a kernel on its tensors' device, with the tiling that is fastest there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

Grid = Callable[[dict[str, int]], tuple[int, ...]]


class Tiling(NamedTuple):
    """A kernel's depth step is not tuned: it fixes the order of the sums, so every tiling gives the same bits."""

    rows: int
    channels: int
    warps: int
    stages: int
    # Bytes of shared memory that a card must offer. tests/kernels/test_ahead_of_time.py holds each to its figure.
    needs: int = 0

    def config(self) -> Any:
        return triton.Config({"ROWS": self.rows, "CHANNELS": self.channels}, self.warps, self.stages)


# What one thread block may have on an A100, and on an H100 or B200. Consumer cards offer 99 kB.
A100, LARGE_CARD = 163 << 10, 227 << 10


def tilings_for(tilings: tuple[Tiling, ...], device: torch.device) -> tuple[Tiling, ...]:
    if device.type != "cuda":  # The interpreter cannot time anything.
        return tilings[:1]
    card: Any = torch.cuda.get_device_properties(device)
    return tuple(tiling for tiling in tilings if tiling.needs <= card.shared_memory_per_block_optin)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    with _on(first.device):
        kernel[grid](first, *arguments, **constants)


def launch_matmul(
    kernel: Any, tilings: tuple[Tiling, ...], out: Tensor, depth: int, *arguments: Any, **constants: Any
) -> None:
    """The kernel takes (out, rows, channels, depth, size_class, ...). Tuning is redone only as the rows double."""
    rows, channels = out.shape

    def grid(meta: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(rows, meta["ROWS"]) * triton.cdiv(channels, meta["CHANNELS"]),)

    with _on(out.device):
        tuned = _tuned(kernel, tilings_for(tilings, out.device))
        tuned[grid](out, rows, channels, depth, rows.bit_length(), *arguments, **constants)


@cache
def _tuned(kernel: Any, tilings: tuple[Tiling, ...]) -> Any:
    return triton.autotune([tiling.config() for tiling in tilings], key=["size_class", "channels", "depth"])(kernel)


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@triton.jit
def tile_of_program(rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's row and channel indices, in 64 bits: a video's rows × features can pass 2^31.

    Neighbouring programs walk down 8 row tiles before moving across, so that they share weights in L2.
    """
    program = tl.program_id(0)
    per_band = 8 * tl.cdiv(channels, CHANNELS)
    top = program // per_band * 8
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, 8)
    down, across = top + program % per_band % height, program % per_band // height
    return down.to(tl.int64) * ROWS + tl.arange(0, ROWS), across.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
