"""What a whole pipeline asks of the card, the host's memory and the bus, under each kind of offloading."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from dqc.generation.copy_lane import pinned_bytes
from dqc.generation.streaming import streamed_among
from dqc.io.words import Offload
from dqc.models.components import Kind
from dqc.tools.fit.footprint import Footprint

# For the allocator's fragmentation, and the libraries' workspaces.
ALLOWANCE = 1.05
# Of the size in `block:SIZE`.
DIGITS = 3
UNITS = {"GB": 9, "MB": 6, "kB": 3, "B": 0}


class Demand(NamedTuple):
    peak_bytes: int
    ram_bytes: int
    bus_bytes_per_step: int


def demand_of(parts: Collection[Footprint], offload: Offload) -> Demand:
    weights = sum(part.weight_bytes for part in parts)
    if offload == Offload.NONE:
        return Demand(round(ALLOWANCE * (weights + max(part.activation_bytes for part in parts))), 0, 0)
    if offload == Offload.MODEL:
        return Demand(round(ALLOWANCE * max(part.weight_bytes + part.activation_bytes for part in parts)), weights, 0)
    return _by_block(parts, offload.kept_bytes)


def keeping_what_fits(parts: Collection[Footprint], vram_bytes: int) -> Offload:
    """Block offloading that fills the card with the denoisers' blocks."""
    denoisers = [part for part in parts if part.kind is Kind.DENOISER and part.blocks]
    if not denoisers or _by_block(parts, 0).peak_bytes > vram_bytes:
        return Offload.BLOCK
    every_block = _keeping(max(map(_all_blocks_bytes, denoisers)), ROUND_CEILING)
    if _by_block(parts, every_block.kept_bytes).peak_bytes <= vram_bytes:
        return every_block
    low, high = 0, every_block.kept_bytes
    smallest = min(block.weight_bytes for part in denoisers for block in part.blocks)
    best = Offload.BLOCK
    while high - low > max(smallest // 2, high // 10**DIGITS, 1):
        middle = (low + high) // 2
        tried = _keeping(middle, ROUND_FLOOR)
        if _by_block(parts, tried.kept_bytes).peak_bytes <= vram_bytes:
            low, best = middle, tried
        else:
            high = middle
    return best if best.kept_bytes >= smallest else Offload.BLOCK


def _keeping(nbytes: int, rounding: str) -> Offload:
    """With a size that is short to type."""
    size = Context(DIGITS, rounding).create_decimal(nbytes)
    unit, exponent = next((unit, exponent) for unit, exponent in UNITS.items() if size >= 10**exponent)
    return Offload.parse(f"block:{size.scaleb(-exponent).normalize():f}{unit}")


def _by_block(parts: Collection[Footprint], kept_bytes: int) -> Demand:
    peaks, bus, buffers, most_kept = [], 0.0, 0, 0
    for part in (part for part in parts if part.kind is Kind.DENOISER and not part.stays):
        streamed = _streamed(part, kept_bytes)
        kept = part.weight_bytes - sum(streamed.values())
        peaks.append(kept + _passing_bytes(part, streamed))
        bus += part.calls_per_step * sum(streamed.values())
        buffers = max(buffers, pinned_bytes(max(streamed.values(), default=0)))
        most_kept = max(most_kept, kept)
    for part in parts:
        if part.stays:
            peaks.append(part.activation_bytes)
        elif part.kind is not Kind.DENOISER:
            outside_blocks = part.weight_bytes - _all_blocks_bytes(part)
            running = (block.weight_bytes + block.activation_bytes for block in part.blocks)
            beside = most_kept if part.kind is Kind.OTHER else 0
            peaks.append(beside + outside_blocks + max([part.activation_bytes, *running]))
            bus += part.calls_per_step * part.weight_bytes
    peak = max(peaks) + sum(part.weight_bytes for part in parts if part.stays)
    ram = buffers + sum(part.weight_bytes for part in parts if not part.stays)
    return Demand(round(ALLOWANCE * peak), ram, round(bus))


def _all_blocks_bytes(part: Footprint) -> int:
    return sum(block.weight_bytes for block in part.blocks)


def _streamed(part: Footprint, kept_bytes: int) -> dict[int, int]:
    """Place among the blocks -> bytes."""
    sizes = {place: block.weight_bytes for place, block in enumerate(part.blocks)}
    return {place: sizes[place] for place in streamed_among(sizes, kept_bytes)}


def _passing_bytes(part: Footprint, streamed: Mapping[int, int]) -> int:
    """The most that activations take together with the block that runs, and the next that is streamed."""
    most, ahead = part.activation_bytes, 0
    for place, block in sorted(enumerate(part.blocks), key=lambda entry: -entry[1].turn):
        most = max(most, block.activation_bytes + streamed.get(place, 0) + ahead)
        ahead = streamed.get(place, ahead)
    return most
