"""A pipeline with some of its models from other files. The weights that those replace are never looked for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dqc.checkpoint.components import Component, list_components, without_components
from dqc.checkpoint.file_parts import FileParts, is_single_file
from dqc.checkpoint.foreign.lookalikes import MisfitError
from dqc.checkpoint.location import HubOptions, Location
from dqc.checkpoint.replacements import (
    folder_component,
    local_file,
    name_for_records,
    parse_replacements,
    require_findable,
)
from dqc.checkpoint.source import Source
from dqc.checkpoint.split_off import take_split_off
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError, suggest
from dqc.io.text import StrPath
from dqc.models.components import is_denoiser

# Bundles have none, and diffusers runs them without.
SAFETY_CHECKER = "safety_checker"


@dataclass(frozen=True)
class Assembly(Source):
    # Component -> what took its place, with no local path.
    replaced: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: StrPath, options: HubOptions, headers_only: bool) -> Assembly:
        """The files are read first, so that one which does not fit is refused before the rest is downloaded."""
        given, options = parse_replacements(options.components), replace(options, components=None)
        for file in given.values():
            require_findable(file)
        bundle = FileParts.read(local_file(model, options)) if is_single_file(model) else None
        location = bundle.config_location(options) if bundle else Location(model, options)
        index, components = list_components(location)
        if index is None:
            raise DqcError(
                f"{location.name} is a single model, and this needs a whole pipeline. Name the folder that holds "
                "model_index.json, without --subfolder."
            )
        _require_models(given, components, location)
        files = _Files(components, given)
        if bundle:
            files.add_bundle(bundle, is_config_named=bool(options.config))
            if SAFETY_CHECKER in components and SAFETY_CHECKER not in given:
                index = without_components(index, [SAFETY_CHECKER])
                del components[SAFETY_CHECKER]
        for name, file in given.items():
            if is_single_file(file):
                files.add(name, file, options)
            else:
                components[name] = folder_component(file, name, components[name], options)
        in_folders = {name: component for name, component in components.items() if name not in files.models}
        rest = cls(location, index, {}, in_folders)._with_models(headers_only)
        models = rest.models | files.models
        return cls(
            location,
            index,
            {name: models[name] for name in components if name in models},
            components | rest.components,
            files.scheduler_settings,
            {name: name_for_records(file) for name, file in (files.split_off | given).items()},
        )


def _require_models(names: Collection[str], components: Mapping[str, Component], location: Location) -> None:
    models = [name for name, component in components.items() if component.is_model]
    for name in names:
        if name not in models:
            raise DqcError(
                f"--with (components=) names {name!r}, and {location.name} has no such model.{suggest(name, models)} "
                f"It has: {', '.join(models)}."
            )


class _Files:
    """The models that come from single files."""

    def __init__(self, components: Mapping[str, Component], named: Collection[str]) -> None:
        self._components, self._named = components, named
        self.models: dict[str, StoredModel] = {}
        self.scheduler_settings: dict[str, Any] = {}
        # Components that nobody named, and that came with their denoiser.
        self.split_off: dict[str, StrPath] = {}

    def add(self, name: str, given: StrPath, options: HubOptions) -> None:
        component = self._components[name]
        file = FileParts.read(local_file(given, options, "vision_config" in component.read_config()))
        try:
            # In a bundle of two encoders that are alike, the one with the component's name.
            stored = file.take(component, sorted(file.left, key=lambda part: part.prefix != f"{name}."))
        except MisfitError as error:
            raise DqcError(f"--with {name}: {error} With --with, MODEL gives that config.") from error
        file.require_no_orphan_scales()
        self.models[name] = stored
        self._add_split_off(file, name, given, is_pipeline_named=True)
        if is_denoiser(name, component.kind):
            self.scheduler_settings |= file.scheduler_settings(self._components.get("scheduler"))
        if file.left:
            note = f"{file.path.name}: its {name} is taken, as asked, and not {file.left_names}."
            self.models[name] = replace(stored, notes=(*stored.notes, note))

    def add_bundle(self, file: FileParts, is_config_named: bool) -> None:
        """The file that was named as the model itself."""
        models = {name: part for name, part in self._components.items() if part.is_model and name != SAFETY_CHECKER}
        unnamed = {name: component for name, component in models.items() if name not in self._named}
        main, stored = file.take_main(unnamed or models)
        if twins := [name for name in unnamed if name != main and models[name].kind is stored.model_class]:
            raise DqcError(
                f"{file.path.name} could be the {main} or the {twins[0]}. Name the pipeline, and say which with "
                f"--with {main}=FILE."
            )
        found = {main: stored} | file.take_others({name: models[name] for name in models if name != main})
        file.require_no_orphan_scales()
        self.models |= {name: model for name, model in found.items() if name not in self._named}
        self._add_split_off(file, main, file.path, is_config_named)
        file.require_all_taken(main)
        self.scheduler_settings |= file.scheduler_settings(self._components.get("scheduler"))
        # Models of one shape differ in their encoders and schedulers, so a guess would do only for configs.
        if not is_config_named and (absent := [name for name in unnamed if name not in self.models]):
            raise DqcError(
                f"{file.path.name} holds no {absent[0]}. Name the pipeline that it is for with --config (config=), "
                "which then gives the rest."
            )

    def _add_split_off(self, file: FileParts, denoiser: str, given: StrPath, is_pipeline_named: bool) -> None:
        unnamed = {name: component for name, component in self._components.items() if name not in self._named}
        found = take_split_off(file, self._components[denoiser].kind, unnamed, is_pipeline_named)
        self.models |= found
        self.split_off |= dict.fromkeys(found, given)
