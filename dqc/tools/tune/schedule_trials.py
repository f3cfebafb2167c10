"""Lets the speed-up that skips steps try its own settings on a few samples, within a budget of denoiser calls."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dqc.generation.generator import Generator
from dqc.generation.offload import Offload, run_with_offload
from dqc.generation.sampling import Sample
from dqc.io import progress
from dqc.models.components import denoisers_of
from dqc.models.patterns import Patterns
from dqc.speedups import SPEEDUPS
from dqc.tools.metrics.scores import PairScore
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.speed_options import Keys
from dqc.tools.tune.task import Task


@dataclass
class ScheduleTrials:
    """They share one loaded pipeline, which the first rank runs. Nothing is timed, and nothing stored."""

    task: Task
    # With the even schedule, and that schedule's key in the recipe.
    run: ModelRun
    even: Keys
    calls: int
    # In computed steps.
    budget: float
    spent: int = 0
    # By setting and sample.
    _errors: dict[tuple[str, int], float] = field(default_factory=dict)

    def best(self) -> list[Keys]:
        """Schedules from `calls` computed steps down, or none if nothing beat the even one."""
        found: list[Keys] = []
        if self.task.ranks.is_first:
            conditions = self.run.conditions
            found = run_with_offload(conditions.offload, conditions.device, self.run.plan, self._search)
        found, self.spent = self.task.ranks.from_first((found, self.spent))
        return found

    def _search(self, offload: Offload) -> list[Keys]:
        ((key, even),) = self.even.items()
        speedup, conditions = SPEEDUPS[key], self.run.conditions
        samples = self.task.ranks.share(self.task.searched)
        self.task.reference.run(samples)
        self._errors.clear()  # Running out of memory starts it again.
        pipe = self.run.model.open(conditions, offload)
        generator = Generator(pipe, conditions.sampling, conditions.device, conditions.dtype)
        denoisers = {name: model for name, model in denoisers_of(pipe).items() if speedup.state_of(model)}

        def trial(advance: Any, setting: Any, count: int) -> float:
            new = [sample for sample in samples[:count] if (repr(setting), sample.index) not in self._errors]
            if self.spent + len(new) * self.calls > self.budget:
                return math.inf
            for name, model in denoisers.items():
                speedup.apply(model, speedup.state_for(setting, name, model, Patterns(())))
            for sample in new:
                self._errors[repr(setting), sample.index] = self._error(generator, sample)
                self.spent += self.calls
                advance(self.calls)
            return statistics.fmean(self._errors[repr(setting), sample.index] for sample in samples[:count])

        with progress.task(f"Searching which {self.calls} steps to compute", int(self.budget)) as advance:
            settings = speedup.search(even, self.calls, denoisers.values(), partial(trial, advance))
        return [{key: setting} for setting in settings]

    def _error(self, generator: Generator, sample: Sample) -> float:
        expected = self.task.reference.served(sample).output()
        return self._excess(self.task.scorer.score(self.run.model.name, expected, generator.generate(sample).media))

    def _excess(self, pair: PairScore) -> float:
        """How far past its tightest limit a pair is, as a share of that limit."""
        if pair.fault:
            return math.inf
        limits = self.task.gates.with_defaults(pair).limits  # type: ignore[arg-type]
        return max(
            (metric.badness(pair.of(metric)) - metric.badness(limit)) / (abs(limit) or 1)
            for metric, limit in limits.items()
            if pair.of(metric) is not None
        )
