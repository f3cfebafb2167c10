"""A pipeline or a single model on disk, known from its configs and headers alone."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from dqc.checkpoint.components import Component, list_components, lone_component
from dqc.checkpoint.foreign import comfy, lookalikes, modelopt
from dqc.checkpoint.foreign.layers import has_quantized_tensors
from dqc.checkpoint.foreign.model import read_model
from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, QuantizationConfig, weight_file_names
from dqc.checkpoint.library_models import PICKLE_SUFFIX, LibraryModel, library_for
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions, Location
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object
from dqc.models import classes
from dqc.models.classes import CONFIG_KEY
from dqc.models.components import Kind, kinds_of, main_component, named

logger = logging.getLogger(__name__)
MAX_FILE_NAME_BYTES = 255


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

    def downloaded(self, names: Collection[str] | None = None) -> Source:
        """With the files of these models, by default of all, in place of their headers on the hub."""
        absent = [name for name in (self.models if names is None else names) if not self.models[name].is_here]
        if not absent:
            return self
        folders = {name: ModelFolder(self.components[name]) for name in absent}
        _fetch(folders.values(), headers_only=False)
        return replace(self, models=self.models | {name: folder.read() for name, folder in folders.items()})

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
        return replace(self, models=models, components=components)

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


class ModelFolder:
    """Which files hold one model's weights, and how they are to be read."""

    def __init__(self, component: Component) -> None:
        self.component, self.location = component, component.location
        self.config, self.folder = component.read_config(), component.folder
        self.quantization, self.variant = None, component.variant
        if is_quantized_by_dqc(self.config):
            self.quantization = QuantizationConfig.parse(self.config[CONFIG_KEY], self.folder / MODEL_CONFIG)
            self.variant = TRANSFORMERS_VARIANT if classes.library_of(component.kind) == "transformers" else None

    @property
    def files(self) -> list[Path]:
        """Those that should hold the weights."""
        single, index = weight_file_names(classes.library_of(self.component.kind), self.variant)
        older_index = f"{single.partition('.')[0]}.safetensors.{self.variant}.index.json"
        indexes = [self.folder / name for name in (index, older_index) if (self.folder / name).is_file()]
        return _shards(indexes[0]) if indexes else [self.folder / single]

    @property
    def is_here(self) -> bool:
        return all(path.exists() for path in self.files)

    def lacks_variant(self, headers_only: bool) -> bool:
        """Once the variant's files have been fetched, unless only headers are wanted."""
        if self.quantization or self.variant is None or len(files := self.files) > 1:
            return False
        return self.location.header(files[0]) is None if headers_only else not files[0].exists()

    def read(self, headers_only: bool = False) -> StoredModel:
        if self.location.options.uses_libraries and not self.quantization and (files := self._library_files()):
            return LibraryModel.of(self.component.kind, self.folder, self.config, files)
        tensors: dict[str, ReadableTensor] = {}
        for path in self.files:
            if not (headers_only or self.location.obtain(path)) or (header := self.location.header(path)) is None:
                raise DqcError(f"{path} is missing. {self._advice()}")
            if twice := tensors.keys() & header.keys():
                raise DqcError(f"{min(twice)} is in two shards of {self.folder}. Copy or download the model again.")
            tensors |= header
        if not self.quantization:
            lookalikes.require_known_kind(tensors)
            modelopt.require_real_quantization(tensors, self.folder)
        if self.quantization or not (self.config.get(CONFIG_KEY) is not None or has_quantized_tensors(tensors)):
            # With only attention or a step cache, the weights are plain, and can still be quantized.
            quantization = self.quantization if self.quantization and self.quantization.changes_weights else None
            return StoredModel(
                self.component.kind, self.folder, self.config, quantization, tensors, is_here=self.is_here
            )
        if not self.is_here and (self.config.get(CONFIG_KEY) is None or any(map(comfy.is_description, tensors))):
            return self.read()  # ComfyUI's files say what they hold in more than their list of tensors.
        return replace(read_model(tensors, self.component.kind, self.config, self.folder), is_here=self.is_here)

    def _library_files(self) -> list[Path]:
        """Empty if dqc reads this model itself."""
        if self.is_here:
            return self.files if library_for(self.config) else []
        if self.location.options.allow_pickle and self.location.is_hub:
            self.location.fetch_matching(self.folder, f"*{PICKLE_SUFFIX}")
        pickles = sorted(self.folder.glob(f"*{PICKLE_SUFFIX}"))
        return pickles if self.location.options.allow_pickle and not any(self.folder.glob("*.safetensors")) else []

    def _advice(self) -> str:
        present = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if len(self.files) > 1:
            return "The index lists it as a shard: copy or download the model again."
        if present:
            return f"The folder has {present[0]}: if that is a variant such as fp16, name it with --variant (variant=)."
        if self.location.is_hub and self.location.is_offline:
            return "It is not in the hub's cache, and dqc is offline. Load it once online, or name its --variant."
        if self.location.options.uses_libraries:
            return "If it has .bin files instead, loading them can run code. If you trust them, pass --allow-pickle."
        return (
            "dqc reads safetensors only, because loading .bin or .ckpt files can run code. If you trust those, load "
            "them with from_pretrained and call save_pretrained. If they have a variant, name it with --variant."
        )


def _shards(index_path: Path) -> list[Path]:
    weight_map = read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DqcError(f"{index_path} lists no tensors. Copy or download the model again.")
    for name in weight_map.values():
        if not isinstance(name, str) or not _is_shard_name(name):
            raise DqcError(
                f"{index_path} points at {name!r:.80}, which is not a shard beside it. Do not trust this copy."
            )
    return [index_path.with_name(name) for name in sorted(set(weight_map.values()))]


def _is_shard_name(name: str) -> bool:
    is_plain = name.isprintable() and len(name.encode()) <= MAX_FILE_NAME_BYTES
    return is_plain and Path(name).name == name and name.endswith(".safetensors")
