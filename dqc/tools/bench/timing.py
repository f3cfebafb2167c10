"""Time several functions in turns, so that a machine's drift falls on all of them alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from statistics import median

import torch
from pydantic import BaseModel

from dqc.backends.timing import seconds_a_call


class Timing(BaseModel):
    seconds: float
    fastest: float
    slowest: float


def time_in_turns(
    functions: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int = 1
) -> dict[str, Timing]:
    """Medians for one call. Warm the functions up first. More `calls` in a turn hide a GPU's launch latency."""
    runs: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            runs[name].append(seconds_a_call(function, device, calls))
    return {name: Timing(seconds=median(times), fastest=min(times), slowest=max(times)) for name, times in runs.items()}
