"""How long a call takes on its device."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
from pydantic import BaseModel

from dqc.kernels.probation import synchronize

TIMED_RUNS = 3
# On an accelerator, calls are queued back to back as in a model, so that launching hides behind the kernels...
QUEUED_CALLS = 8
# ...unless one call takes so many seconds that launching is nothing beside it.
LONG_CALL = 2e-3


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs, after one that warms up."""
    first = seconds_a_call(run, device)
    calls = 1 if device.type == "cpu" or first > LONG_CALL else QUEUED_CALLS
    return min(seconds_a_call(run, device, calls) for _ in range(TIMED_RUNS))


def seconds_a_call(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


class Timing(BaseModel):
    seconds: float
    fastest: float
    slowest: float


def time_in_turns(
    functions: Mapping[str, Callable[[], object]], device: torch.device, rounds: int, calls: int = 1
) -> dict[str, Timing]:
    """Medians for one call, taken in turns so that drift falls on all alike. Warm the functions up first."""
    runs: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            runs[name].append(seconds_a_call(function, device, calls))
    return {name: Timing(seconds=median(times), fastest=min(times), slowest=max(times)) for name, times in runs.items()}
