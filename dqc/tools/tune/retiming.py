"""Time short samples again, in turns. A machine's speed drifts from second to second, which is all that they take."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from dqc.generation.sampling import Sample
from dqc.io.cache import Cache
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.task import Task

# Longer samples average the drift out, and loading their models again would cost minutes.
SHORT_SECONDS = 0.5
ROUNDS = 7


def seconds_of(task: Task, runs: Sequence[ModelRun], samples: Sequence[Sample]) -> list[float]:
    """Each run's median for one sample. The first run is the reference."""
    seconds = [_median_seconds(task, run, samples) for run in runs]
    if seconds[0] >= SHORT_SECONDS or len(runs) == 1:
        return seconds
    return seconds_in_turns(task, runs, samples)


def seconds_in_turns(task: Task, runs: Sequence[ModelRun], samples: Sequence[Sample]) -> list[float]:
    """Each is held to the first run's time in its own round."""
    rounds = [_round(task, runs, samples[number % len(samples)]) for number in range(ROUNDS)]
    reference = median(times[0] for times in rounds)
    return [reference * median(times[place] / times[0] for times in rounds) for place in range(len(runs))]


def _round(task: Task, runs: Sequence[ModelRun], sample: Sample) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:  # So that nothing is found done.
        return [_median_seconds(task, replace(run, store=Cache(Path(folder))), [sample]) for run in runs]


def _median_seconds(task: Task, run: ModelRun, samples: Sequence[Sample]) -> float:
    return median(facts.seconds for facts in task.timings(run, samples))
