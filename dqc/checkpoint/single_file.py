"""Open whatever a user names: a folder, a hub id, or a checkpoint in one file, as diffusers or ComfyUI would."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from dqc.checkpoint.assembly import SAFETY_CHECKER, Assembly
from dqc.checkpoint.components import Component, list_components, without_components
from dqc.checkpoint.file_parts import FileParts, is_single_file, refuse_other_file
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.replacements import local_file
from dqc.checkpoint.source import ModelFolder, Source
from dqc.checkpoint.split_off import take_split_off
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.io.text import StrPath
from dqc.models.components import ALONE

logger = logging.getLogger(__name__)


def open_source(
    model: StrPath, options: HubOptions | None = None, headers_only: bool = False, model_class: Any = None
) -> Source:
    """With `model_class`, it is read as that one model."""
    options, is_file = options or HubOptions(), is_single_file(model)
    if not is_file and Path(model).expanduser().is_file():
        refuse_other_file(model)
    if options.config and not is_file:
        raise DqcError(f"--config is for a single-file checkpoint, and {model} is not a file. Leave it out.")
    source: Source
    if options.components or (is_file and options.needs_pipeline):
        source = Assembly.of(model, options, headers_only)
    elif is_file:
        source = _open_file(FileParts.read(local_file(model, options)), options, model_class)
    else:
        source = Source.open(model, options, headers_only, model_class)
        if options.workflow and source.pipeline_index is None:
            raise DqcError(f"{model} is a single model, which has no workflows. Leave --workflow (workflow=) out.")
        return source
    for note in source.notes:
        logger.warning("%s", note)
    return source


def _open_file(file: FileParts, options: HubOptions, model_class: Any) -> Source:
    location = file.config_location(options)
    index, components = list_components(location)
    name, stored = file.take_main(components, model_class)
    others = {} if model_class else _other_models(file, components, name)
    file.require_no_orphan_scales()
    if index is not None and not model_class:
        file.require_all_taken(name)
    settings = file.scheduler_settings(components.get("scheduler"), can_change=bool(others))
    if not others:
        return Source(location, None, {ALONE: stored}, {})
    models = {name: stored} | others
    absent = [name for name, component in components.items() if component.is_model and name not in models]
    kept = {name: component for name, component in components.items() if name not in absent}
    return Source(location, without_components(index or {}, absent), models, kept, settings)


def _other_models(file: FileParts, components: dict[str, Component], main: str) -> dict[str, StoredModel]:
    """The rest of a bundle's pipeline, or nothing if the file and the config's folder together do not hold it all."""
    wanted = {name: part for name, part in components.items() if part.is_model and name not in (main, SAFETY_CHECKER)}
    trial = replace(file)
    if found := trial.take_others(wanted):
        found |= take_split_off(trial, components[main].kind, wanted, is_pipeline_named=False)
    # A part that dqc could not place may be a fine-tuned version of an absent model, so no other stands in for it.
    if absent := [name for name in wanted if name not in found]:
        if not found or any(part.prefix for part in trial.left):
            return {}
        folders = {name: ModelFolder(wanted[name]) for name in absent}
        if not all(folder.is_here for folder in folders.values()):
            return {}
        found |= {name: folder.read() for name, folder in folders.items()}
    file.left = trial.left
    return found
