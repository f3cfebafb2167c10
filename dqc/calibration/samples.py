"""What calibration fits to: samples that a pipeline generates, or the calls that come with a lone model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.generation.calls import Call, Recording, record_calls
from dqc.generation.generator import Generator
from dqc.generation.offload import execution_device
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.models.components import ALONE, models_of
from dqc.planning.recipe import Calibration

CALLS_PER_SAMPLE = 6
# Far from the seeds of `compare` and `tune`, whose scores must come from samples that nothing was fitted to.
FIRST_SEED = 1 << 29
PROMPTS = Path(__file__).with_name("prompts.txt")


@dataclass(frozen=True)
class CalibrationData:
    # Unquantized.
    pipe_or_module: Any
    # What a pipeline generates, or the keywords of a lone model's calls.
    samples: Sampling | Sequence[Mapping[str, Any]]

    def record(self, components: Collection[str], recording: Recording) -> list[dict[str, list[Call]]]:
        """For each sample, each component's calls."""
        if not isinstance(self.samples, Sampling):
            return [{ALONE: [recording.add((), keywords)]} for keywords in self.samples]
        pipe = self.pipe_or_module
        models: dict[str, Any] = {component: models_of(pipe)[component] for component in components}
        first = next(iter(models.values()))
        generator, calls = Generator(pipe, self.samples, execution_device(first), first.dtype), []
        with progress.task("Generating samples to calibrate on", len(self.samples.samples)) as advance:
            for sample in self.samples.samples:
                calls.append(record_calls(generator, sample, models, recording, CALLS_PER_SAMPLE))
                advance(1)
        return calls


def calibration_sampling(sampling_of: Callable[..., Sampling], settings: Calibration) -> Sampling:
    """`sampling_of` takes the settings as keywords. The prompts and seeds are calibration's own."""
    sampling = sampling_of(**dict(settings))
    if sampling.pipeline.condition == "prompt" and settings.prompts is None:
        sampling = sampling_of(**dict(settings) | {"prompts": PROMPTS})
    if len(sampling.samples) < 2:
        raise DqcError("Calibration needs two samples or more, to check each technique. Add prompts or seeds.")
    return replace(sampling, samples=tuple(replace(s, seed=FIRST_SEED + s.index) for s in sampling.samples))
