"""What a folder's index says: each component's class, and where its files are."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from dqc.checkpoint.location import MODEL_CONFIG, MODULAR_INDEX, PIPELINE_INDEX, Location
from dqc.errors import DqcError
from dqc.io.text import json_text, read_json_object
from dqc.models import classes
from dqc.models.components import ALONE
from dqc.models.groups import MEMBER_CLASSES, member_names
from dqc.models.pipeline_info import with_workflow


@dataclass(frozen=True)
class Component:
    kind: Any
    location: Location
    subfolder: str
    variant: str | None

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, nn.Module)

    @property
    def folder(self) -> Path:
        """Early pipelines keep every component's files at the top."""
        own = self.location.folder / self.subfolder
        return own if own.is_dir() else self.location.folder

    def read_config(self) -> dict[str, Any]:
        name = MODEL_CONFIG if self.is_model else self.kind.config_name
        if not (self.folder / name).is_file() and not self.location.obtain(
            self.location.folder / self.subfolder / name
        ):
            raise DqcError(
                f"{self.location.folder / self.subfolder / name} is missing. Copy or download the model again."
            )
        return read_json_object(self.folder / name)


def lone_component(location: Location, model_class: Any) -> dict[str, Component]:
    location.fetch_small_files([])
    return {ALONE: Component(model_class, location, "", location.options.variant)}


def list_components(location: Location) -> tuple[dict[str, Any] | None, dict[str, Component]]:
    """The pipeline's index, or None for a single model, and the components that are not null."""
    paths = location.folder / PIPELINE_INDEX, location.folder / MODULAR_INDEX
    for path in reversed(paths) if location.options.workflow else paths:
        if path.is_file():
            index = with_workflow(read_json_object(path), location.options.workflow)
            classes.find_class("diffusers", index.get("_class_name"))
            components = _modular(index, location) if path.name == MODULAR_INDEX else _standard(index, location)
            if not any(component.is_model for component in components.values()):
                raise DqcError(f"{path} lists no model. Restore it, or download it again.")
            return index, components
    if not location.obtain(location.folder / MODEL_CONFIG):
        raise DqcError(
            f"{location.name} has neither {PIPELINE_INDEX} nor {MODEL_CONFIG}, so it is not a diffusers model. "
            "Name the folder that holds one of them."
        )
    config = read_json_object(location.folder / MODEL_CONFIG)
    architectures = config.get("architectures")
    if "_class_name" not in config and isinstance(architectures, list) and architectures:
        return None, lone_component(location, classes.find_class("transformers", architectures[0]))
    if not issubclass(model_class := classes.find_class("diffusers", config.get("_class_name")), nn.Module):
        raise DqcError(f"{location.name} holds a {model_class.__name__}, which has no weights. Name a model.")
    return None, lone_component(location, model_class)


def write_pipeline_index(folder: Path, index: dict[str, Any]) -> None:
    kept = {key: value for key, value in index.items() if key not in ("_name_or_path", "_module")}
    (folder / (MODULAR_INDEX if _modular_entries(kept) else PIPELINE_INDEX)).write_text(json_text(self_contained(kept)))


def without_components(index: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    if _modular_entries(index):
        return {key: value for key, value in index.items() if key not in names}
    return index | {name: [None, None] for name in names}


def self_contained(index: dict[str, Any]) -> dict[str, Any]:
    """A modular index for a folder that holds every component under its own name."""
    entries = {
        name: [*entry[:2], {"type_hint": entry[2].get("type_hint") or entry[:2], "subfolder": name}]
        for name, entry in _modular_entries(index).items()
    }
    return index | entries


def _standard(index: dict[str, Any], location: Location) -> dict[str, Component]:
    kinds = {
        name: classes.find_class(*entry) for name, entry in _entries(index, 2).items() if isinstance(entry[0], str)
    }
    location.fetch_small_files(list(kinds))
    for group, kind in list(kinds.items()):
        if member := MEMBER_CLASSES.get(kind.__name__):
            names = member_names(group, lambda name: (location.folder / name).is_dir())
            kinds |= dict.fromkeys(names, classes.find_class("diffusers", member))
    components = {name: Component(kind, location, name, location.options.variant) for name, kind in kinds.items()}
    parameters = inspect.signature(classes.find_class("diffusers", index["_class_name"]).__init__).parameters
    # diffusers lists a scheduler that the pipeline makes for itself, and saves no file for it.
    if "scheduler" in components and "scheduler" in parameters and parameters["scheduler"].default is None:
        scheduler = components["scheduler"]
        if not (scheduler.folder / scheduler.kind.config_name).is_file():
            del components["scheduler"]
    return components


def _modular(index: dict[str, Any], location: Location) -> dict[str, Component]:
    """As in diffusers, a component in this folder is preferred to the one that the index points at."""
    entries, components = _modular_entries(index), {}
    subfolders = {name: str(entry[2].get("subfolder") or "") for name, entry in entries.items()}
    if outside := [text for text in subfolders.values() if Path(text).is_absolute() or ".." in Path(text).parts]:
        raise DqcError(f"The index of {location.name} points at {outside[0]!r}, outside it. Do not trust this copy.")
    location.fetch_small_files([subfolder for subfolder in subfolders.values() if subfolder])
    for name, (*own_class, where) in entries.items():
        hint, subfolder = where.get("type_hint") or own_class, subfolders[name]
        if not isinstance(hint, list) or len(hint) != 2 or hint[0] is None:
            continue
        hinted = classes.find_class(*hint)  # Even for an absent component, since diffusers would import it.
        kind = classes.find_class(*own_class) if own_class[0] else hinted
        variant = location.options.variant or where.get("variant")
        if subfolder and (location.folder / subfolder).is_dir():
            components[name] = Component(kind, location, subfolder, variant)
        elif repository := where.get("pretrained_model_name_or_path") or where.get("repo"):
            options = replace(location.options, revision=where.get("revision"), subfolder=subfolder or None)
            elsewhere = Location(str(repository), options, first_files=["*config.json"])
            if location.is_hub and not elsewhere.is_hub:
                raise DqcError(
                    f"The index of {location.name} points at the local folder {repository}. Do not trust it."
                )
            elsewhere.fetch_small_files([] if issubclass(kind, nn.Module) else ["."])
            components[name] = Component(kind, elsewhere, "", variant)
    return components


def _modular_entries(index: dict[str, Any]) -> dict[str, Any]:
    """A `ModularPipeline`'s entries have a third item, which says where the component is loaded from."""
    return {name: entry for name, entry in _entries(index, 3).items() if isinstance(entry[2], dict)}


def _entries(index: dict[str, Any], length: int) -> dict[str, Any]:
    return {
        name: entry
        for name, entry in index.items()
        if name.isidentifier() and not name.startswith("_") and isinstance(entry, list) and len(entry) == length
    }
