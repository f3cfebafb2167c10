"""Generate everything that one model owes the report, skipping what is on disk already."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from dqc import api
from dqc.compile.compiler import CompileStats
from dqc.errors import DqcError
from dqc.generation.calls import Call, Recording
from dqc.generation.generator import Generator
from dqc.generation.offload import Offload, run_with_offload
from dqc.generation.pictures import pictures_among
from dqc.generation.sampling import Sample
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.io.disk import require_room
from dqc.io.keys import key_of
from dqc.models.components import denoisers_of
from dqc.models.tuned_for import usage_of_call, usage_of_weights
from dqc.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe
from dqc.planning.speed_notes import speed_notes
from dqc.tools.environment import describe_environment
from dqc.tools.memory import PeakMemory
from dqc.tools.metrics.tensors import TensorError, tensor_error
from dqc.tools.runs.base import Conditions, Model
from dqc.tools.runs.layer_errors import LayerProbe
from dqc.tools.runs.store import Facts, Record

# Far from any seed that a run uses itself.
OTHER_SEED = 1 << 30


class Job(StrEnum):
    EAGER = "eager"
    COMPILED = "compiled"
    # The reference's two baselines.
    REPEAT = "repeat"
    OTHER_SEED = "other_seed"
    # A candidate that is handed the reference's latents after every step.
    FORCED = "forced"


@dataclass
class ModelRun:
    """One model's outputs. `reference` is None for the reference itself."""

    model: Model
    conditions: Conditions
    store: Cache
    plan: Plan
    reference: ModelRun | None = None
    # The jobs that were found on disk, and so were timed in an earlier run.
    reused: int = 0

    @classmethod
    def prepare(cls, model: Model, conditions: Conditions, store: Cache, reference: ModelRun | None = None) -> ModelRun:
        """Download and calibrate, and refuse whatever cannot be run."""
        conditions = model.adjusted(conditions)
        return cls(model, conditions, store, model.plan(conditions), reference)

    def prepare_recipe(self, recipe: Recipe, name: str) -> ModelRun:
        """A candidate of this reference."""
        return self.prepare(self.model.with_recipe(name, recipe), self.conditions, self.store, self)

    def draft_plan(self, recipe: Recipe) -> Plan:
        return self.model.with_recipe("planned", recipe).draft_plan(self.conditions)

    def under(self, **changes: Any) -> ModelRun:
        """With other conditions, of those that leave its plan as it is."""
        return replace(self, conditions=replace(self.conditions, **changes))

    @cached_property
    def key(self) -> str:
        conditions, sampling = self.conditions, self.conditions.sampling
        environment = describe_environment(conditions.device)
        del environment["dqc"]  # The store's own version says when dqc's outputs change.
        return key_of(
            self.model.describe().key,
            [(row.full_name, row.spec.key) for row in self.plan if row.spec],
            *[(row.full_name, row.folded_rank) for row in self.plan if row.folded_rank],
            self.model.recipe and self.model.recipe.to_dict(),
            self.reference and (self.reference.key, conditions.pin),
            (conditions.dtypes, sampling.scheduler, sampling.arguments, environment),
        )

    def served(self, sample: Sample) -> Record:
        return self.record(Job.COMPILED if self.conditions.compile else Job.EAGER, sample)

    def jobs(self, sample: Sample) -> Iterator[Job]:
        yield Job.EAGER
        if self.conditions.is_probe(sample):
            yield from (Job.FORCED,) if self.reference else (Job.REPEAT, Job.OTHER_SEED)
        if self.conditions.compile:
            yield Job.COMPILED

    def record(self, job: Job, sample: Sample) -> Record:
        extras = (
            self.conditions.is_probe(sample),
            job == Job.FORCED and sample.index == 0,
            job == Job.COMPILED and self.conditions.compile_fallback,
        )
        return Record(self.store, (self.key, job, sample.key, extras))

    def input_pictures(self, sample: Sample) -> list[Image.Image]:
        return pictures_among(self.conditions.sampling.call_arguments(sample))

    def facts(self) -> Facts:
        """What was measured on the first sample. Only the first rank has it."""
        return self.record(Job.EAGER, self.conditions.sampling.samples[0]).facts()

    def usage(self, sample: Sample | None = None) -> dict[str, Any]:
        """What a recipe's `tuned_for` holds, from a sample that this rank has made: by default the first."""
        sampling = self.conditions.sampling
        sample = sample or sampling.samples[0]
        frames = self.served(sample).output().frames
        side = {"height": frames.shape[1], "width": frames.shape[2]} if len(frames) else {}
        of_call = usage_of_call(sampling.pipeline, sampling.call_arguments(sample), sampling.new_scheduler(), side)
        return of_call | usage_of_weights(self.model.provenance().loras, self.conditions.dtype)

    def run(self, samples: Sequence[Sample]) -> None:
        jobs = [(job, sample) for sample in samples for job in self.jobs(sample)]
        pending = [(job, sample) for job, sample in jobs if not self._is_done(self.record(job, sample))]
        self.reused = len(jobs) - len(pending)
        if pending:
            conditions = self.conditions
            run_with_offload(conditions.offload, conditions.device, self.plan, partial(self._load_and_run, pending))
            gc.collect()  # Hooks and compiled blocks form cycles, and the next model needs the room.
            if self.conditions.device.type == "cuda":
                torch.cuda.empty_cache()

    def _is_done(self, record: Record) -> bool:
        """Offloading changes no picture, but a time taken under another kind than the one asked for is no answer."""
        return record.is_whole() and self.conditions.offload in (Offload.AUTO, record.facts().offload)

    def _load_and_run(self, pending: list[tuple[Job, Sample]], offload: Offload) -> None:
        conditions = self.conditions
        pipe = self.model.open(conditions, offload)
        generator = Generator(pipe, conditions.sampling, conditions.device, conditions.dtype)
        with progress.task(f"Generating {self.model.name}", len(pending)) as advance:
            for compiled in (False, True):
                phase = [(job, sample) for job, sample in pending if (job == Job.COMPILED) == compiled]
                if not phase:
                    continue
                stats = api.compile_blocks(pipe, fallback=conditions.compile_fallback) if compiled else CompileStats(0)
                generator.warm_up(phase[0][1])
                rows = [row for row in api.plan_of(pipe) if row.method != "none"]
                for job, sample in phase:
                    with Recording() as recording:
                        self._run_job(job, sample, generator, stats, rows, offload, recording)
                    if (job, sample) == pending[0]:  # Twice the pixels: the report holds them again.
                        size = 2 * self.record(job, sample).output().frames.nbytes * len(pending)
                        require_room(self.store.folder, size, self.store.folder)
                    advance(1)

    def _run_job(
        self,
        job: Job,
        sample: Sample,
        generator: Generator,
        stats: CompileStats,
        rows: list[LayerPlan],
        offload: Offload,
        recording: Recording,
    ) -> None:
        kept: list[Call] = []
        trajectory: list[TensorError | None] = []
        guide = self.reference.record(Job.EAGER, sample) if self.reference else None

        def keep(values: Tensor) -> Tensor:
            kept.append(recording.add((values.cpu(),), {}))
            return values

        def force(values: Tensor) -> Tensor:
            expected = self._matching(guide, len(trajectory), values)
            trajectory.append(tensor_error(expected, values))
            return expected.to(values)

        is_traced = job == Job.EAGER and self.conditions.is_probe(sample)
        probe = LayerProbe(generator.pipe) if job == Job.FORCED and sample.index == 0 else None
        seeded = replace(sample, seed=sample.seed + OTHER_SEED) if job == Job.OTHER_SEED else sample
        compile_seconds = stats.seconds
        with (
            PeakMemory(self.conditions.device) as peak,
            probe.listening() if probe else nullcontext(),
            _idle_denoisers(generator.pipe) as idle,
        ):
            result = generator.generate(seeded, force if job == Job.FORCED else keep if is_traced else None)
        latents = (call.arguments()[0][0] for call in kept)
        if guide and is_traced:  # Compared afterwards, to stay out of the timing.
            trajectory = [tensor_error(self._matching(guide, step, own), own) for step, own in enumerate(latents)]
        facts = Facts(
            seconds=result.seconds - (stats.seconds - compile_seconds),
            stage_seconds=result.stage_seconds,
            peak_memory_bytes=peak.bytes,
            compile_seconds=stats.seconds,
            graphs=stats.graphs,
            fallbacks=stats.fallbacks,
            kernels=Counter(row.kernel for row in rows),
            speed_notes=list(speed_notes(rows, self.conditions.device)),
            unscored=sorted(idle & {row.component for row in rows}),
            offload=offload,
            trajectory=trajectory,
            layers=probe.errors(self.reference.model) if probe and self.reference else [],
        )
        self.record(job, sample).write(result.media, facts, [] if guide else latents)

    def _matching(self, guide: Record | None, step: int, own: Tensor) -> Tensor:
        assert guide is not None
        if (expected := guide.latents(step)).shape != own.shape:
            raise DqcError(f"{self.model.name} makes latents of another shape. Is it a copy of this model?")
        return expected


@contextmanager
def _idle_denoisers(pipe: Any) -> Iterator[set[str]]:
    """The names of those that have not been called yet."""
    denoisers = denoisers_of(pipe)
    idle = set(denoisers)
    with ExitStack() as hooks:
        for name, model in denoisers.items():
            hooks.enter_context(model.register_forward_pre_hook(lambda *unused, name=name: idle.discard(name)))
        yield idle
