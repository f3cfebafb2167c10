"""Precision levels for whole text encoders, which a tuning from a trellis-coded method chooses too.

An encoder runs once for each picture, so its activations stay unquantized. It is judged by how far it moves the
denoiser's first output, the only one for which the latents are still the reference's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dqc.generation.generator import Generator
from dqc.generation.offload import Offload, leave_the_card
from dqc.generation.sampling import Sample
from dqc.io import progress
from dqc.models.components import Kind, is_denoiser, models_of, named
from dqc.plan import Plan
from dqc.planning.recipe import Recipe, Setting
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.tune.levels import WEIGHT_NOISE, Option, weight_only
from dqc.tools.tune.sensitivity import BROKEN, Probe, Sensitivities, first_tensor

PROBED = Setting(method="w4a8", activations="none")


def tunable(reference: Plan, base: Recipe) -> list[str]:
    """One that has a recipe of its own keeps it, even if that is `none`. So does one that is quantized already."""
    if base.spec is None or base.spec.weights.trellis is None:
        return []
    settled = {*base.components, *(row.component for row in reference if row.spec)}
    return [name for name in named(reference.kinds, Kind.TEXT_ENCODER) if name not in settled]


def options() -> list[Option]:
    shares = {
        weight_only(Setting(method=name)): own / WEIGHT_NOISE[PROBED.method] for name, own in WEIGHT_NOISE.items()
    }
    return [Option(None, {}), *(Option(setting, {PROBED: share}) for setting, share in shares.items())]


@dataclass(frozen=True)
class TextEncoderProbe(Probe):
    """Each candidate quantizes one text encoder and nothing else. Its figure goes under that component's name."""

    def _measure(self, samples: Sequence[Sample], total: int, offload: Offload) -> None:
        with progress.task("Ranking text encoders", len(samples) * (1 + len(self.candidates))) as advance:

            def first_outputs(run: ModelRun) -> Iterator[Tensor]:
                generator = self._generator(run.candidate, offload)
                for sample in samples:
                    yield _first_output(generator, sample)
                    advance(1)

            references = list(first_outputs(self.reference))
            for run in self.candidates:
                (component,) = {row.component for row in run.plan if row.spec}
                for sample, expected, actual in zip(samples, references, first_outputs(run), strict=True):
                    error = ((actual - expected).square().sum() / expected.square().sum()).nan_to_num(BROKEN, BROKEN)
                    found: Sensitivities = {component: float(error)}
                    self._entry(run, sample).write_json(found)


class _Enough(BaseException):
    """Ends a generation early. It is no `Exception`, which the generator would report as the pipeline's failure."""


def _first_output(generator: Generator, sample: Sample) -> Tensor:
    seen: list[tuple[nn.Module, Tensor]] = []

    def stop(denoiser: nn.Module, inputs: Any, output: Any) -> None:
        seen.append((denoiser, first_tensor(output).float().cpu()))
        raise _Enough

    with ExitStack() as hooks, suppress(_Enough):
        for name, model in models_of(generator.pipe).items():
            if is_denoiser(name, model):
                hooks.enter_context(model.register_forward_hook(stop))
        generator.generate(sample)
    denoiser, output = seen[0]
    leave_the_card(denoiser)
    return output
