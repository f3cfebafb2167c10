"""Time several functions in turns, so that a machine's drift falls on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
from pydantic import BaseModel

from dqc.backends.check import synchronize
from dqc.io import progress


class Timing(BaseModel):
    seconds: float
    fastest: float
    slowest: float


def time_in_turns(
    functions: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int = 1
) -> dict[str, Timing]:
    """Medians for one call. Warm the functions up first. More `calls` in a turn hide a GPU's launch latency."""
    runs: dict[str, list[float]] = {name: [] for name in functions}
    with progress.task("Timing", rounds * len(functions)) as advance:
        for _ in range(rounds):
            for name, function in functions.items():
                synchronize(device)
                start = time.perf_counter()
                for _ in range(calls):
                    function()
                synchronize(device)
                runs[name].append((time.perf_counter() - start) / calls)
                advance(1)
    return {name: Timing(seconds=median(own), fastest=min(own), slowest=max(own)) for name, own in runs.items()}
