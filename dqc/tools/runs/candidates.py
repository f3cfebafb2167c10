"""Turn what the user named into models that can be run, before any picture is made."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.file_parts import is_single_file
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.split_off import read_split_off, split_off_of
from dqc.errors import DqcError
from dqc.generation.prompts import Prompts
from dqc.io.words import Offload
from dqc.models.components import ALONE
from dqc.models.pipeline_info import workflow_of
from dqc.planning.recipe import METHOD_NAMES, RECIPE_SUFFIXES, Recipe, RecipeLike
from dqc.tools.ranks import Ranks
from dqc.tools.runs.base import Conditions, Model
from dqc.tools.runs.checkpoints import files_of, place_of
from dqc.tools.runs.command import distinct, without_local_path
from dqc.tools.runs.image_api import ImageApi, is_address
from dqc.tools.runs.library_loading import with_libraries
from dqc.tools.runs.models import LiveModel, StoredModel
from dqc.tools.runs.options import TIMEOUT, LoadingOptions, SamplingOptions
from dqc.tools.runs.served import ServedModel

REFERENCE = "reference"
# Recipes, checkpoints, live pipelines and servers' addresses. A dict names them.
Candidates = Sequence[RecipeLike | Any] | Mapping[str, RecipeLike | Any] | str


def find_reference(
    given: Any, prompts: Prompts | None, sampling: SamplingOptions, loading: LoadingOptions, ranks: Ranks
) -> tuple[Model, Conditions]:
    """A live pipeline keeps its own device, and any model its own dtypes, unless others are asked for."""
    model: Model
    if is_address(given):
        raise DqcError("A server can only be a candidate. Name the model first: dqc compare MODEL http://HOST:PORT.")
    if isinstance(given, str | os.PathLike):
        source = open_source(given, loading.hub_options())
        model = StoredModel(REFERENCE, source, loading.lora)
    elif not _is_pipeline(given):
        raise DqcError(f"Pictures need a hub id, a folder or a whole pipeline, not a {type(given).__name__}.")
    elif loading.lora:
        raise DqcError("A live pipeline is run as it is. Call its load_lora_weights, and leave lora= out.")
    elif loading.components or loading.config:
        raise DqcError("A live pipeline is run as it is. Pass components= and config= to dqc.load, and not here.")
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


def resolve(
    candidates: Candidates, reference: Model, timeout: float = TIMEOUT, allow_pickle: bool = False
) -> list[Model]:
    """`timeout` is for servers."""
    if isinstance(candidates, Mapping) and "method" not in candidates:
        return [_resolve(given, reference, name, timeout, allow_pickle) for name, given in candidates.items()]
    is_one = isinstance(candidates, str | os.PathLike | Mapping | Recipe | nn.Module) or _is_pipeline(candidates)
    if not (given := [candidates] if is_one else list(candidates)):
        raise DqcError("There is nothing to compare with. Name a method, a recipe file or a checkpoint folder.")
    names = distinct([REFERENCE, *map(name_of, given)])[1:]
    return [
        _resolve(candidate, reference, name, timeout, allow_pickle)
        for candidate, name in zip(given, names, strict=True)
    ]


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


def _resolve(given: Any, reference: Model, name: str, timeout: float, allow_pickle: bool) -> Model:
    if is_address(given):
        return ServedModel(name, ImageApi.at(given, timeout))
    if _is_pipeline(given):
        return LiveModel(name, given, is_taken_as_it_is=True)
    if not isinstance(given, str | os.PathLike) or _is_recipe(given):
        return reference.with_recipe(name, Recipe.of(given))
    classes = reference.describe().classes
    files, candidate, filled = files_of(str(given), classes), reference, set[str]()
    for path, component in files:
        checkpoint = _open_checkpoint(path, reference, allow_pickle)
        if checkpoint.pipeline_index is not None:
            if len(files) > 1:
                raise DqcError(f"{name} lists a whole pipeline among other files. Name one model's folder there.")
            return with_libraries(_whole_pipeline(reference, name, checkpoint))
        shown = name if len(files) == 1 else name_of(path)
        held = {place_of(classes, shown, checkpoint, component): checkpoint} | _split_off(checkpoint, reference)
        for place, source in held.items():
            if place in filled:
                raise DqcError(f"{name} has two files for the {place}. Keep one.")
            filled.add(place)
            candidate = candidate.with_component(name, place, source)
    return with_libraries(candidate)


def _split_off(checkpoint: Source, reference: Model) -> dict[str, Source]:
    """What else a denoiser's file holds is scored with it."""
    denoiser, found = checkpoint.models[ALONE], {}
    for name, part in split_off_of(denoiser).items():
        if name not in reference.describe().classes:
            raise DqcError(
                f"{denoiser.origin.name} also holds a {name}, and the reference has none. Compare it with its original."
            )
        stored = read_split_off(denoiser, name, part, reference.component(name))
        found[name] = replace(checkpoint, models={ALONE: stored})
    return found


def _open_checkpoint(path: str, reference: Model, allow_pickle: bool) -> Source:
    hub = HubOptions(workflow=reference.describe().workflow, uses_libraries=True, allow_pickle=allow_pickle)
    checkpoint = open_source(path, reference.single_file_options()) if is_single_file(path) else Source.open(path, hub)
    for stored in checkpoint.models.values():
        stored.require_hosts_arithmetic()
    return checkpoint


def _is_recipe(given: str | os.PathLike[str]) -> bool:
    """A method's name means the method; a folder of that name is written ./int8."""
    text, path = str(given).lower(), Path(given).expanduser()
    is_word = isinstance(given, str) and "/" not in text and "@" not in text
    if is_word and text in METHOD_NAMES:
        return True
    is_checkpoint = path.is_dir() or is_single_file(path)
    return not is_checkpoint and (is_word or path.is_file() or text.endswith(RECIPE_SUFFIXES))


def _whole_pipeline(reference: Model, name: str, checkpoint: Source) -> Model:
    description, index = reference.describe(), checkpoint.pipeline_index or {}
    if (theirs := index["_class_name"]) != (ours := description.pipeline_name):
        raise DqcError(f"{name} is a {theirs}, but the reference is a {ours}. Compare it with its own original.")
    if (workflow := workflow_of(index)) != description.workflow:
        raise DqcError(f"{name} holds one workflow alone. Load the reference with --workflow {workflow}.")
    settings = checkpoint.scheduler_settings.items()
    if missing := {key: value for key, value in settings if reference.scheduler_config().get(key) != value}:
        raise DqcError(
            f"{name} needs a scheduler with {missing}, but every checkpoint is run with the reference's. "
            "Compare it with its own original."
        )
    return StoredModel(name, checkpoint)
