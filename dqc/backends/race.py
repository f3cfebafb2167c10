"""The one way to choose among kernels, for matmuls and attention alike: check each, time those that pass, and time
the unquantized operation beside them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dqc.backends import hardware
from dqc.errors import RunError
from dqc.io.cache import Cache, Entry
from dqc.kernels import probation
from dqc.kernels.probation import Fault, versions

logger = logging.getLogger(__name__)

# The contender that would run without dqc. It is timed, and needs no check.
UNQUANTIZED = "unquantized"
# A later contender must be this much faster to displace an earlier one, so that timing noise does not decide.
CLEAR_WIN = {"cpu": 0.9, "cuda": 0.97}
# ...and must save this many seconds.
WORTH_SAVING = {"cpu": 2e-5, "cuda": 2e-6}
# Above this relative time, users are told that quantizing costs them speed. Less is within a short timing's noise.
SLOWER = 1.1


@dataclass(frozen=True)
class Result:
    # Of each contender that passed, and of UNQUANTIZED.
    seconds: dict[str, float]
    faults: dict[str, Fault]

    def fastest(self, names: Sequence[str], device: torch.device) -> str | None:
        """Of those that passed. `names` is in the order that they are expected to win."""
        kind = "cuda" if device.type == "cuda" else "cpu"
        winner, time_to_beat = None, float("inf")
        for name in names:
            if (seconds := self.seconds.get(name, float("inf"))) < time_to_beat:
                winner = name
                time_to_beat = min(CLEAR_WIN[kind] * seconds, seconds - WORTH_SAVING[kind])
        return winner

    def relative_time(self, name: str) -> float | None:
        """Above 1, the contender is slower than the unquantized operation."""
        return self.seconds[name] / self.seconds[UNQUANTIZED] if name in self.seconds else None


@dataclass(frozen=True)
class Race:
    device: torch.device
    # With the device, its software and the contenders, this is all that decides the result.
    key: Any
    contenders: Sequence[str]
    # By a contender's name: what is wrong with its results, and how long it takes.
    fault: Callable[[str], str | None]
    seconds: Callable[[str], float]

    def run(self) -> Result:
        faults = {name: fault for name in self.contenders if (fault := self._check(name))}
        sound = [name for name in self.contenders if name not in faults]
        return Result({name: self.seconds(name) for name in (*sound, UNQUANTIZED)}, faults)

    def result(self) -> Result:
        """An earlier start's, or else a new one, which is kept. Replicas wait for each other, and so agree."""
        if result := self.recall():
            return result
        with Cache.named("backends").locked():
            return self.recall() or self._keep(self.run())

    def recall(self) -> Result | None:
        """A fault that may have passed is looked for again, and the race is void if it has."""
        if (record := self._entry.read_json()) is None:
            return None
        faults = {}
        for name, (text, is_lasting) in record["faults"].items():
            if (fault := Fault(text, is_lasting) if is_lasting else self._check(name)) is None:
                return None
            faults[name] = fault
        return Result(record["seconds"], faults)

    @property
    def _entry(self) -> Entry:
        machine = hardware.describe(self.device), versions(self.device)
        return Cache.named("backends").entry(machine, self.key, self.contenders)

    def _check(self, name: str) -> Fault | None:
        return probation.fault_of(name, self.device, partial(self.fault, name))

    def _keep(self, result: Result) -> Result:
        try:
            self._entry.write_json({"seconds": result.seconds, "faults": result.faults})
        except RunError as error:
            logger.warning("%s Until then, each start does that work again.", error)
        return result
