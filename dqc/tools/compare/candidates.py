"""Turn what the user named into models that can be run, before any picture is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.lora import Loras, read_changes
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.provenance import provenance_of_source
from dqc.checkpoint.single_file import is_single_file, open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.loading.dtypes import Dtypes
from dqc.loading.load_plan import LoadPlan, skeleton
from dqc.loading.stream import Stream
from dqc.loading.to_memory import load_into_memory, ready_to_stream
from dqc.models.components import ALONE, models_of
from dqc.plan import Plan
from dqc.planning.recipe import METHOD_NAMES, RECIPE_SUFFIXES, Recipe, RecipeLike
from dqc.tools.compare.command import distinct, without_local_path
from dqc.tools.compare.conditions import Conditions
from dqc.tools.compare.live import LiveCandidate, is_pipeline

REFERENCE = "reference"
# Recipes, checkpoints and live pipelines. A dict names them.
Candidates = Sequence[RecipeLike | Any] | Mapping[str, RecipeLike | Any] | str


@dataclass(frozen=True)
class Candidate:
    """A model on disk, with what is done to it as it loads. `LiveCandidate` has the same methods."""

    name: str
    source: Source
    recipe: Recipe | None
    lora: Loras | None = None
    # That of a lone model which was put into `source`.
    recorded: Provenance | None = None

    @property
    def key(self) -> Any:
        return source_key(self.source), lora_key(self.lora)

    @property
    def provenance(self) -> Provenance:
        return self.recorded or provenance_of_source(self.source, self.lora)

    @property
    def scheduler_config(self) -> Mapping[str, Any]:
        return self.source.scheduler_config() if "scheduler" in self.source.accessories else {}

    @property
    def notes(self) -> Sequence[str]:
        """What reading the files changed, such as dequantizing a format that dqc does not run."""
        return self.source.notes if self.recipe is None else ()

    def with_recipe(self, name: str, recipe: Recipe) -> Candidate:
        return replace(self, name=name, recipe=recipe)

    def adjusted(self, conditions: Conditions) -> Conditions:
        return conditions

    def load_plan(self, dtype: Dtypes, device: torch.device, offload: Offload = Offload.AUTO) -> LoadPlan:
        return ready_to_stream(LoadPlan.of(self.source, self.recipe, dtype, self.lora), device, offload)

    def plan(self, conditions: Conditions) -> Plan:
        return self.load_plan(conditions.dtypes, conditions.device, conditions.offload).plan

    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any:
        """From the stored weights, as `dqc quantize` does, so that a method scores the same as its checkpoint."""
        load_plan = self.load_plan(conditions.dtypes, conditions.device, conditions.offload)
        return load_into_memory(load_plan, conditions.device, conditions.pin, round_first=False, offload=offload)

    def weight_reader(self, component: str) -> Callable[[str], Tensor | None]:
        """Reads one unquantized tensor at a time, by name."""
        if (model := self.source.models.get(component)) is None:
            return lambda name: None
        changes = read_changes(self.lora, self.source).get(component)
        stored = Stream.match(skeleton(model, model.dtype), model, changes).stored
        return lambda name: found.read(0, found.numel).view(found.shape) if (found := stored.get(name)) else None


AnyCandidate = Candidate | LiveCandidate


def resolve(candidates: Candidates, reference: AnyCandidate) -> list[AnyCandidate]:
    if isinstance(candidates, Mapping) and "method" not in candidates:
        return [_resolve(given, reference, name) for name, given in candidates.items()]
    is_one = isinstance(candidates, str | os.PathLike | Mapping | Recipe | nn.Module) or is_pipeline(candidates)
    if not (given := [candidates] if is_one else list(candidates)):
        raise DqcError("There is nothing to compare with. Name a method, a recipe file or a checkpoint folder.")
    names = distinct([REFERENCE, *map(_name_of, given)])[1:]
    return [_resolve(one, reference, name) for one, name in zip(given, names, strict=True)]


def _name_of(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return without_local_path(str(given))
    if is_pipeline(given):
        return type(given).__name__
    if isinstance(given, nn.Module):
        raise DqcError("A lone model makes no pictures. Put it in a pipeline, and pass that as the candidate.")
    return Recipe.of(given).label


def _resolve(given: Any, reference: AnyCandidate, name: str) -> AnyCandidate:
    if is_pipeline(given):
        return LiveCandidate(name, given, is_taken_as_it_is=True)
    if not isinstance(given, str | os.PathLike) or _is_recipe(given):
        return reference.with_recipe(name, Recipe.of(given))
    path, at, component = str(given).rpartition("@")
    if not (at and component.isidentifier()) or Path(given).expanduser().exists():
        path, component = str(given), ""
    if not is_single_file(path):
        checkpoint = Source.open(path)
    elif isinstance(reference, LiveCandidate):
        checkpoint = open_source(path, reference.configs())
    else:
        location = reference.source.location
        checkpoint = open_source(path, replace(location.options, config=location.name))
    return _in_place_of(reference, name, checkpoint, component)


def _is_recipe(given: str | os.PathLike[str]) -> bool:
    """A method's name means the method; a folder of that name is written ./int8."""
    text, path = str(given).lower(), Path(given).expanduser()
    is_word = isinstance(given, str) and "/" not in text and "@" not in text
    if is_word and text in METHOD_NAMES:
        return True
    is_checkpoint = path.is_dir() or is_single_file(path)
    return not is_checkpoint and (is_word or path.is_file() or text.endswith(RECIPE_SUFFIXES))


def _in_place_of(reference: AnyCandidate, name: str, checkpoint: Source, component: str) -> AnyCandidate:
    """A checkpoint of one model takes that model's place in the reference's pipeline."""
    if isinstance(reference, LiveCandidate):
        ours = type(reference.pipe).__name__
        classes = {place: type(model) for place, model in models_of(reference.pipe).items()}
    else:
        ours = (reference.source.pipeline_index or {})["_class_name"]
        classes = {place: stored.model_class for place, stored in reference.source.models.items()}
    if checkpoint.pipeline_index is not None:
        if (theirs := checkpoint.pipeline_index["_class_name"]) != ours:
            raise DqcError(f"{name} is a {theirs}, but the reference is a {ours}. Compare it with its own original.")
        settings = checkpoint.scheduler_settings.items()
        if missing := {key: value for key, value in settings if reference.scheduler_config.get(key) != value}:
            raise DqcError(
                f"{name} needs a scheduler with {missing}, but every checkpoint is run with the reference's. "
                "Compare it with its own original."
            )
        return Candidate(name, checkpoint, None)
    model = checkpoint.models[ALONE]
    places = [place for place, model_class in classes.items() if model_class is model.model_class]
    if len(places := [place for place in places if component in ("", place)]) != 1:
        cure = f"Say which it replaces: {name}@{places[-1]}." if places else "Compare it with its own original."
        raise DqcError(
            f"{name} is a lone {model.model_class.__name__}, and the reference has {len(places)} of those"
            f"{f' as its {component}' * bool(component)}. {cure}"
        )
    if isinstance(reference, LiveCandidate):
        return replace(reference, name=name, replacement=(places[0], Candidate(name, checkpoint, None)))
    source = replace(reference.source, models=reference.source.models | {places[0]: model})
    return Candidate(name, source, None, recorded=provenance_of_source(checkpoint))
