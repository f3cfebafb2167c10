"""Turn what the user named into models that can be run, before any picture is made."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import is_single_file, open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.prompts import Prompts
from dqc.io.words import Offload
from dqc.models.components import ALONE
from dqc.models.pipeline_info import workflow_of
from dqc.planning.recipe import METHOD_NAMES, RECIPE_SUFFIXES, Recipe, RecipeLike
from dqc.tools.ranks import Ranks
from dqc.tools.runs.base import Conditions, Model
from dqc.tools.runs.command import distinct, without_local_path
from dqc.tools.runs.models import LiveModel, StoredModel
from dqc.tools.runs.options import LoadingOptions, SamplingOptions

REFERENCE = "reference"
# Recipes, checkpoints and live pipelines. A dict names them.
Candidates = Sequence[RecipeLike | Any] | Mapping[str, RecipeLike | Any] | str


def find_reference(
    given: Any, prompts: Prompts | None, sampling: SamplingOptions, loading: LoadingOptions, ranks: Ranks
) -> tuple[Model, Conditions]:
    """A live pipeline keeps its own device, and any model its own dtypes, unless others are asked for."""
    model: Model
    if isinstance(given, str | os.PathLike):
        offline = loading.local_files_only
        hub = HubOptions(loading.revision, loading.variant, local_files_only=offline, workflow=loading.workflow)
        model = StoredModel(REFERENCE, open_source(given, hub), loading.lora)
    elif not _is_pipeline(given):
        raise DqcError(f"Pictures need a hub id, a folder or a whole pipeline, not a {type(given).__name__}.")
    elif loading.lora:
        raise DqcError("A live pipeline is run as it is. Call its load_lora_weights, and leave lora= out.")
    elif loading.workflow not in (None, workflow_of(given.config)):
        raise DqcError("A live pipeline is run as it is. Pass workflow= to dqc.load, and leave it out here.")
    else:
        model = LiveModel(REFERENCE, given)
    description = model.describe()
    chosen = model.sampling(prompts=prompts, **dict(sampling))
    return model, Conditions(
        chosen,
        parse_device(loading.device or description.device or ranks.device()),
        *description.each_dtype(loading.dtype),
        parse_pin(loading.backend),
        Offload.parse(loading.offload),
        asked_dtype=loading.dtype,
    )


def resolve(candidates: Candidates, reference: Model) -> list[Model]:
    if isinstance(candidates, Mapping) and "method" not in candidates:
        return [_resolve(given, reference, name) for name, given in candidates.items()]
    is_one = isinstance(candidates, str | os.PathLike | Mapping | Recipe | nn.Module) or _is_pipeline(candidates)
    if not (given := [candidates] if is_one else list(candidates)):
        raise DqcError("There is nothing to compare with. Name a method, a recipe file or a checkpoint folder.")
    names = distinct([REFERENCE, *map(name_of, given)])[1:]
    return [_resolve(candidate, reference, name) for candidate, name in zip(given, names, strict=True)]


def name_of(given: Any) -> str:
    """As a report shows it."""
    if isinstance(given, str | os.PathLike):
        return without_local_path(str(given))
    if _is_pipeline(given):
        return type(given).__name__
    if isinstance(given, nn.Module):
        raise DqcError("A lone model makes no pictures. Put it in a pipeline, and pass that as the candidate.")
    return Recipe.of(given).label


def _is_pipeline(thing: object) -> bool:
    return callable(thing) and isinstance(getattr(thing, "components", None), dict)


def _resolve(given: Any, reference: Model, name: str) -> Model:
    if _is_pipeline(given):
        return LiveModel(name, given, is_taken_as_it_is=True)
    if not isinstance(given, str | os.PathLike) or _is_recipe(given):
        return reference.with_recipe(name, Recipe.of(given))
    path, at, component = str(given).rpartition("@")
    if not (at and component.isidentifier()) or Path(given).expanduser().exists():
        path, component = str(given), ""
    hub = HubOptions(workflow=reference.describe().workflow)
    checkpoint = open_source(path, reference.single_file_options()) if is_single_file(path) else Source.open(path, hub)
    for stored in checkpoint.models.values():
        stored.require_hosts_arithmetic()
    return _in_place_of(reference, name, checkpoint, component)


def _is_recipe(given: str | os.PathLike[str]) -> bool:
    """A method's name means the method; a folder of that name is written ./int8."""
    text, path = str(given).lower(), Path(given).expanduser()
    is_word = isinstance(given, str) and "/" not in text and "@" not in text
    if is_word and text in METHOD_NAMES:
        return True
    is_checkpoint = path.is_dir() or is_single_file(path)
    return not is_checkpoint and (is_word or path.is_file() or text.endswith(RECIPE_SUFFIXES))


def _in_place_of(reference: Model, name: str, checkpoint: Source, component: str) -> Model:
    """A checkpoint of one model takes that model's place in the reference's pipeline."""
    description = reference.describe()
    ours, classes = description.pipeline_name, description.classes
    if checkpoint.pipeline_index is not None:
        if (theirs := checkpoint.pipeline_index["_class_name"]) != ours:
            raise DqcError(f"{name} is a {theirs}, but the reference is a {ours}. Compare it with its own original.")
        if (workflow := workflow_of(checkpoint.pipeline_index)) != description.workflow:
            raise DqcError(f"{name} holds one workflow alone. Load the reference with --workflow {workflow}.")
        settings = checkpoint.scheduler_settings.items()
        if missing := {key: value for key, value in settings if reference.scheduler_config().get(key) != value}:
            raise DqcError(
                f"{name} needs a scheduler with {missing}, but every checkpoint is run with the reference's. "
                "Compare it with its own original."
            )
        return StoredModel(name, checkpoint)
    model = checkpoint.models[ALONE]
    places = [place for place, model_class in classes.items() if model_class is model.model_class]
    if len(places := [place for place in places if component in ("", place)]) != 1:
        cure = f"Say which it replaces: {name}@{places[-1]}." if places else "Compare it with its own original."
        raise DqcError(
            f"{name} is a lone {model.model_class.__name__}, and the reference has {len(places)} of those"
            f"{f' as its {component}' * bool(component)}. {cure}"
        )
    return reference.with_component(name, places[0], checkpoint)
