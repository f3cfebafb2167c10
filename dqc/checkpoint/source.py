"""A pipeline or a single model on disk, known from its configs and headers alone."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dqc.checkpoint.components import Component, list_components, lone_component
from dqc.checkpoint.location import HubOptions, Location
from dqc.checkpoint.model_folder import ModelFolder
from dqc.checkpoint.stored_model import StoredModel
from dqc.io.text import StrPath
from dqc.models.components import Kind, kinds_of, main_component, named

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    location: Location
    # None for a single model.
    pipeline_index: dict[str, Any] | None
    models: dict[str, StoredModel]
    # Every component's class and folder, schedulers and tokenizers included.
    components: dict[str, Component]
    # What a single file's flags change in the scheduler's config.
    scheduler_settings: dict[str, Any] = field(default_factory=dict)
    # False if some weights are known only from headers on the hub.
    is_here: bool = True

    @classmethod
    def open(
        cls, model: StrPath, options: HubOptions | None = None, headers_only: bool = False, model_class: Any = None
    ) -> Source:
        """With `model_class`, the folder is read as that one model, whatever its config names."""
        location = Location(model, options or HubOptions())
        index, components = (None, lone_component(location, model_class)) if model_class else list_components(location)
        source = cls(location, index, {}, components)._with_models(headers_only)
        for note in source.notes:
            logger.warning("%s", note)
        return source

    def downloaded(self) -> Source:
        return self._with_models(headers_only=False)

    def _with_models(self, headers_only: bool) -> Source:
        components = dict(self.components)
        folders = {name: ModelFolder(component) for name, component in components.items() if component.is_model}
        _fetch(folders.values(), headers_only)
        # As in diffusers, a variant is taken where it exists. If it exists nowhere, it is a mistake.
        lacking = [name for name, folder in folders.items() if folder.lacks_variant(headers_only)]
        if 0 < len(lacking) < len(folders):
            components |= {name: replace(components[name], variant=None) for name in lacking}
            folders |= {name: ModelFolder(components[name]) for name in lacking}
            _fetch(folders.values(), headers_only)
        models = {name: folder.read(headers_only) for name, folder in folders.items()}
        return replace(self, models=models, components=components, is_here=all(f.is_here for f in folders.values()))

    @property
    def accessories(self) -> dict[str, Any]:
        """Schedulers, tokenizers and the like: name -> class."""
        return {name: component.kind for name, component in self.components.items() if not component.is_model}

    @property
    def kinds(self) -> dict[str, Kind]:
        return kinds_of({name: stored.model_class for name, stored in self.models.items()})

    @property
    def denoisers(self) -> list[str]:
        return named(self.kinds, Kind.DENOISER)

    @property
    def dtype(self) -> torch.dtype:
        """The denoiser's, which the whole pipeline computes in by default."""
        return self.models[main_component(self.kinds)].dtype

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for stored in self.models.values() for note in stored.notes))

    def folder_of(self, component: str) -> Path:
        return self.components[component].folder

    def scheduler_config(self) -> dict[str, Any]:
        return self.components["scheduler"].read_config() | self.scheduler_settings


def _fetch(folders: Collection[ModelFolder], headers_only: bool) -> None:
    for location in () if headers_only else {folder.location for folder in folders}:
        location.fetch([path for folder in folders if folder.location is location for path in folder.files])
