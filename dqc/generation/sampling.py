"""What to generate: the samples, the pipeline's arguments, and the scheduler."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dqc.checkpoint.source import Source
from dqc.errors import DqcError, suggest
from dqc.generation.pictures import picture_mode, with_pictures
from dqc.generation.prompts import Prompt, Prompts, builtin_prompts, prompts_of
from dqc.generation.schedulers import Scheduler, named_scheduler, scheduler_of_pipeline
from dqc.io.keys import key_of
from dqc.models.pipeline_info import PipelineInfo

DEFAULT_CLASSES = 8
DEFAULT_UNCONDITIONAL_SEEDS = 8
MAX_SAMPLES = 1_000_000


@dataclass(frozen=True)
class Sample:
    index: int
    # A class's name or number for a class-conditional pipeline; None for an unconditional one.
    prompt: str | None
    seed: int
    # Those of its own prompt, with pictures as paths, and a key that covers what the pictures show.
    arguments: Mapping[str, Any] = field(default_factory=dict, compare=False)
    arguments_key: str = ""

    @property
    def key(self) -> tuple[str | None, int, str]:
        return self.prompt, self.seed, self.arguments_key


@dataclass(frozen=True)
class Sampling:
    """All of it is checked against the pipeline's class before any weight is loaded."""

    samples: tuple[Sample, ...]
    pipeline: PipelineInfo
    class_ids: Mapping[str, int]
    arguments: Mapping[str, Any]
    # None if the pipeline has none.
    scheduler: Scheduler | None
    # A live pipeline's own, which may have been changed in ways that its config does not show.
    live_scheduler: Any = None
    is_scheduler_named: bool = False
    # Of input pictures that are read from files.
    picture_mode: str = "RGB"

    @classmethod
    def of(
        cls,
        source: Source,
        prompts: Prompts | None = None,
        seeds: int | None = None,
        steps: int | None = None,
        scheduler: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        first_seed: int = 0,
    ) -> Sampling:
        """`first_seed` is for the prompts that name none."""
        if (index := source.pipeline_index) is None:
            raise DqcError(
                f"{source.location.name} is a single model, and pictures need a whole pipeline. "
                "Name the folder that holds model_index.json, and give this model to --with (components=)."
            )
        own = None
        if kind := source.accessories.get("scheduler"):
            own = kind, source.scheduler_config()
        mode = picture_mode(source.models["vae"].config if "vae" in source.models else {})
        pipeline = PipelineInfo.of_index(index)
        return cls._of(pipeline, index, own, mode, prompts, seeds, steps, scheduler, arguments, first_seed)

    @classmethod
    def of_live(cls, pipe: Any, **options: Any) -> Sampling:
        """Takes what `of` takes."""
        mode = picture_mode(getattr(getattr(pipe, "vae", None), "config", {}))
        return cls._of(PipelineInfo.of(pipe), pipe.config, scheduler_of_pipeline(pipe), mode, **options).for_live(pipe)

    @classmethod
    def _of(
        cls,
        pipeline: PipelineInfo,
        index: Mapping[str, Any],
        own_scheduler: Scheduler | None,
        mode: str,
        prompts: Prompts | None,
        seeds: int | None,
        steps: int | None,
        scheduler: str | None,
        arguments: Mapping[str, Any] | None,
        first_seed: int = 0,
    ) -> Sampling:
        condition, rows = pipeline.condition, _prompts(prompts, pipeline)
        if seeds is None:
            seeds = 1 if condition else DEFAULT_UNCONDITIONAL_SEEDS
        if seeds < 1 or (steps is not None and steps < 1):
            raise DqcError("The numbers of seeds and steps must be at least 1.")
        if len(rows) * seeds > MAX_SAMPLES:
            raise DqcError(f"{len(rows)} prompts × {seeds} seeds is past the limit of {MAX_SAMPLES} samples.")
        shared = {**(arguments or {}), **({} if steps is None else {"num_inference_steps": steps})}
        firsts = []
        for row in rows:
            pipeline.check({**shared, **row.arguments})
            key = key_of(with_pictures(row.arguments, mode)) if row.arguments else ""
            seed = first_seed if row.seed is None else row.seed
            firsts.append(Sample(0, row.text if condition else None, seed, row.arguments, key))
        samples = (replace(first, seed=first.seed + more) for more in range(seeds) for first in firsts)
        return cls(
            tuple(replace(sample, index=number) for number, sample in enumerate(samples)),
            pipeline,
            _class_ids([row.text for row in rows], index) if condition == "class_labels" else {},
            with_pictures(shared, mode),
            own_scheduler if scheduler is None else named_scheduler(own_scheduler, scheduler),
            is_scheduler_named=scheduler is not None,
            picture_mode=mode,
        )

    def for_live(self, pipe: Any) -> Sampling:
        """With that pipeline's own scheduler, unless the user named one."""
        if self.is_scheduler_named:
            return self
        return replace(self, scheduler=scheduler_of_pipeline(pipe), live_scheduler=getattr(pipe, "scheduler", None))

    def call_arguments(self, sample: Sample) -> dict[str, Any]:
        arguments = {**self.arguments, **with_pictures(sample.arguments, self.picture_mode)}
        if self.pipeline.condition == "class_labels":
            return arguments | {"class_labels": [self.class_ids[str(sample.prompt)]]}
        return arguments | ({"prompt": sample.prompt} if self.pipeline.condition else {})

    def new_scheduler(self) -> Any:
        """A new one for each sample, since some keep state. Stored candidates get the reference's, not their own."""
        if self.live_scheduler is not None:
            return copy.deepcopy(self.live_scheduler)
        return self.scheduler and self.scheduler[0].from_config(self.scheduler[1])


def _prompts(given: Prompts | None, pipeline: PipelineInfo) -> list[Prompt]:
    if given is not None and pipeline.condition is None:
        raise DqcError(f"{pipeline.name} takes no prompt. Leave the prompts out, and use --seeds for more samples.")
    if given is not None:
        return prompts_of(given)
    if pipeline.condition == "class_labels":
        return [Prompt(str(number)) for number in range(DEFAULT_CLASSES)]
    return list(map(Prompt, builtin_prompts() if pipeline.condition else [""]))


def _class_ids(texts: Sequence[str], index: Mapping[str, Any]) -> dict[str, int]:
    labels = (index.get("id2label") or {}).items()
    known = {name.strip().lower(): int(number) for number, names in labels for name in names.split(",")}
    ids = {}
    for text in texts:
        if not text.isdecimal() and text.lower() not in known:
            raise DqcError(f"This pipeline takes a class's name or number, not {text!r}.{suggest(text, known)}")
        ids[text] = int(text) if text.isdecimal() else known[text.lower()]
    return ids
