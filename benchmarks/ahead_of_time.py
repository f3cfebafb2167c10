"""Compile dqc's Triton kernels for a card that is not here, and read what the compiler made of them.

    with compiling_for(90) as launches:
        quantize(torch.empty(64, 3072, dtype=torch.bfloat16), scheme)
    launches[0].registers

Nothing runs, so outputs stay uninitialized.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from dqc.kernels.gpu import launch, tiling
from dqc.kernels.gpu.launch import Card

CARDS = {
    card.capability: card
    for card in (
        Card("A100", 80, 108, 163 << 10),
        Card("RTX 4090", 89, 128, 99 << 10),
        Card("H100", 90, 132, 227 << 10),
        Card("B200", 100, 148, 227 << 10),
        Card("RTX 5090", 120, 170, 99 << 10),
    )
}


@dataclass
class Launch:
    """It is compiled when one of the compiler's results is first read."""

    card: Card
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @cached_property
    def compiled(self) -> Any:
        with driver_for(self.card):
            return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)

    @property
    def warps(self) -> int:
        return self.compiled.metadata.num_warps

    @property
    def shared_bytes(self) -> int:
        return self.compiled.metadata.shared

    @property
    def ptx(self) -> str:
        return self.compiled.asm["ptx"]

    @property
    def registers(self) -> int:
        return int(re.findall(r"REG:(\d+)", self.sass)[0])

    @property
    def spilled_bytes(self) -> int:
        return int(re.findall(r"STACK:(\d+)", self.sass)[0])

    @property
    def instructions(self) -> Counter[str]:
        """Of the machine code, by name. In a kernel with no loop, each thread runs at most these."""
        names = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)", self.sass, re.MULTILINE)
        return Counter(name for name in names if name != "NOP")

    def instructions_per(self, values: int) -> float:
        """For a kernel with no loop, whose whole grid handles this many values."""
        threads = 32 * self.warps
        for size in self.grid:
            threads *= size
        return self.instructions.total() * threads / values

    @cached_property
    def sass(self) -> str:
        """The machine code, after a header that gives its registers and stack."""
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            # It finds the disassembler on the path.
            command, variables = [str(tool), "-res-usage", "-sass", file.name], {"PATH": str(tool.parent)}
            return subprocess.run(command, capture_output=True, text=True, env=variables, check=True).stdout


@contextmanager
def driver_for(card: Card) -> Iterator[None]:
    """Triton keeps compiled kernels by device number, so each card gets a number of its own."""
    target, number = GPUTarget("cuda", card.capability, 32), -card.capability
    driver = SimpleNamespace(
        get_current_device=lambda: number, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        yield


@contextmanager
def compiling_for(capability: int, every_tiling: bool = False) -> Iterator[list[Launch]]:
    """Record launches in place of making them. A matmul gets its last tiling that fits, or a record for each."""
    card, launches = CARDS[capability], list[Launch]()

    def record(kernel: Any, grid: tuple[int, ...], unused: object, constants: dict[str, Any]) -> launch.Call:
        return lambda *arguments: launches.append(Launch(card, kernel, grid, arguments, constants))

    def untuned(kernel: Any, tilings: Any, constants: dict[str, Any], *arguments: Any) -> launch.Call:
        fitting = [own for own in tilings if own.needs <= card.shared_bytes]
        calls = [record(kernel, own.grid(*arguments[1:3], card), (), constants | own.constants()) for own in fitting]

        def call(*given: Any) -> None:
            for own in calls if every_tiling else calls[-1:]:
                own(*given)

        return call

    with (
        mock.patch.multiple(launch, bind=record, _calls={}, _cards=defaultdict(lambda: card)),
        mock.patch.object(tiling, "fastest", untuned),
    ):
        yield launches
