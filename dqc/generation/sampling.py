"""What to generate, and how to ask any kind of diffusers pipeline for it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from dqc.checkpoint import classes
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, suggest
from dqc.generation.prompts import builtin_prompts, checked, read_prompts
from dqc.io.text import StrPath, read_json_object

# dqc sets these itself, so that both sides get the same and their outputs can be read.
RESERVED = ("prompt", "class_labels", "generator", "output_type", "return_dict")
DEFAULT_CLASSES = 8
DEFAULT_UNCONDITIONAL_SEEDS = 8
MAX_SAMPLES = 1_000_000
# Its class and its config.
Scheduler = tuple[Any, dict[str, Any]]


@dataclass(frozen=True)
class Sample:
    index: int
    # A class's name or number for a class-conditional pipeline; None for an unconditional one.
    prompt: str | None
    seed: int


@dataclass(frozen=True)
class Sampling:
    """All of it is checked against the pipeline's class before any weight is loaded."""

    samples: tuple[Sample, ...]
    # "prompt", "class_labels" or None.
    condition: str | None
    class_ids: Mapping[str, int]
    arguments: Mapping[str, Any]
    # None if the pipeline has none.
    scheduler: Scheduler | None

    @classmethod
    def of(
        cls,
        source: Source,
        prompts: Sequence[str] | StrPath | None = None,
        seeds: int | None = None,
        steps: int | None = None,
        scheduler: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Sampling:
        if source.pipeline_index is None:
            raise DqcError(
                f"{source.location.name} is a single model, and pictures need a whole pipeline. "
                "Name the folder that holds model_index.json."
            )
        pipeline_class = classes.find_class("diffusers", source.pipeline_index["_class_name"])
        own = None
        if kind := source.accessories.get("scheduler"):
            own = kind, read_json_object(source.folder_of("scheduler") / kind.config_name)
        return cls._of(pipeline_class, source.pipeline_index, own, prompts, seeds, steps, scheduler, arguments)

    @classmethod
    def of_live(cls, pipe: Any, **options: Any) -> Sampling:
        """Takes what `of` takes."""
        scheduler = getattr(pipe, "scheduler", None)
        return cls._of(type(pipe), pipe.config, scheduler and (type(scheduler), dict(scheduler.config)), **options)

    @classmethod
    def _of(
        cls,
        pipeline_class: Any,
        index: Mapping[str, Any],
        own_scheduler: Scheduler | None,
        prompts: Sequence[str] | StrPath | None,
        seeds: int | None,
        steps: int | None,
        scheduler: str | None,
        arguments: Mapping[str, Any] | None,
    ) -> Sampling:
        parameters = inspect.signature(pipeline_class.__call__).parameters
        condition = next((name for name in ("prompt", "class_labels") if name in parameters), None)
        texts = _texts(prompts, condition, pipeline_class.__name__)
        if seeds is None:
            seeds = 1 if condition else DEFAULT_UNCONDITIONAL_SEEDS
        if seeds < 1 or (steps is not None and steps < 1):
            raise DqcError("The numbers of seeds and steps must be at least 1.")
        if len(texts) * seeds > MAX_SAMPLES:
            raise DqcError(f"{len(texts)} prompts × {seeds} seeds is past the limit of {MAX_SAMPLES} samples.")
        pairs = ((text, seed) for seed in range(seeds) for text in texts)
        given = {**(arguments or {}), **({} if steps is None else {"num_inference_steps": steps})}
        return cls(
            tuple(Sample(index, text, seed) for index, (text, seed) in enumerate(pairs)),
            condition,
            _class_ids(texts, index) if condition == "class_labels" else {},
            _checked_arguments(given, parameters, pipeline_class.__name__),
            _scheduler(own_scheduler, scheduler),
        )

    def call_arguments(self, sample: Sample) -> dict[str, Any]:
        if self.condition == "class_labels":
            return {**self.arguments, "class_labels": [self.class_ids[str(sample.prompt)]]}
        return {**self.arguments, **({"prompt": sample.prompt} if self.condition else {})}

    def new_scheduler(self) -> Any:
        """A new one for each sample, since some keep state. Candidates get the reference's, not their own."""
        return self.scheduler and self.scheduler[0].from_config(self.scheduler[1])


def _texts(prompts: Sequence[str] | StrPath | None, condition: str | None, pipeline: str) -> Sequence[str | None]:
    if prompts is None:
        if condition == "class_labels":
            return [str(number) for number in range(DEFAULT_CLASSES)]
        return builtin_prompts() if condition else [None]
    if condition is None:
        raise DqcError(f"{pipeline} takes no prompt. Leave the prompts out, and use --seeds for more samples.")
    if isinstance(prompts, os.PathLike) or (isinstance(prompts, str) and os.path.isfile(prompts)):
        return read_prompts(prompts)
    if not prompts:
        raise DqcError("The list of prompts is empty. Give at least one, or none at all for the built-in set.")
    return checked([prompts] if isinstance(prompts, str) else [str(prompt) for prompt in prompts])


def _class_ids(texts: Sequence[str | None], index: Mapping[str, Any]) -> dict[str, int]:
    labels = (index.get("id2label") or {}).items()
    known = {name.strip().lower(): int(number) for number, names in labels for name in names.split(",")}
    ids = {}
    for text in map(str, texts):
        if not text.isdecimal() and text.lower() not in known:
            raise DqcError(f"This pipeline takes a class's name or number, not {text!r}.{suggest(text, known)}")
        ids[text] = int(text) if text.isdecimal() else known[text.lower()]
    return ids


def _checked_arguments(
    given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter], pipeline: str
) -> dict[str, Any]:
    named = {name: p for name, p in parameters.items() if name != "self" and p.kind != p.VAR_KEYWORD}
    for name in given:
        if name in RESERVED:
            raise DqcError(f"dqc sets the argument {name} itself. Use --prompt and --seeds instead.")
        if name not in named:
            raise DqcError(f"{pipeline} takes no argument {name!r}.{suggest(name, named)}")
    needed = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    if "image" in named and "strength" in named:
        needed.append("image")
    for name in needed:
        if name not in given and name not in RESERVED:
            raise DqcError(f"{pipeline} needs the argument {name}. Pass --arg {name}=..., or --image for a picture.")
    return {
        name: open_picture(value) if name.endswith("image") and isinstance(value, str | os.PathLike) else value
        for name, value in given.items()
    }


def open_picture(path: StrPath) -> Image.Image:
    try:
        with Image.open(path) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DqcError(f"Cannot read {path} as a picture ({error}). Name a PNG, JPEG or WebP file.") from error


def _scheduler(own: Scheduler | None, name: str | None) -> Scheduler | None:
    import diffusers

    if name is None:
        return own
    if own is None:
        raise DqcError("This pipeline has no scheduler to replace. Leave --scheduler out.")
    known = {known.lower(): known for known in dir(diffusers) if known.endswith("Scheduler")}
    if name.lower() not in known:
        raise DqcError(f"diffusers has no scheduler {name!r}.{suggest(name, known.values())}")
    return getattr(diffusers, known[name.lower()]), own[1]
