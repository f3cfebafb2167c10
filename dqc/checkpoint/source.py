"""A pipeline or a single model on disk, known from its configs and headers alone."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dqc.checkpoint import classes
from dqc.checkpoint.foreign.configs import read_foreign
from dqc.checkpoint.layout import (
    COMPUTE_DTYPES,
    CONFIG_KEY,
    TRANSFORMERS_VARIANT,
    QuantizationConfig,
    weight_file_names,
)
from dqc.checkpoint.location import HubOptions, Location
from dqc.checkpoint.tensor_files import ReadableTensor, commonest_dtype
from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object
from dqc.planning import structure

PIPELINE_INDEX = "model_index.json"
MODEL_CONFIG = "config.json"


@dataclass(frozen=True)
class StoredModel:
    model_class: Any
    # Its folder, or the single file that it was converted from.
    origin: Path
    config: dict[str, Any]
    quantization: QuantizationConfig | None
    tensors: dict[str, ReadableTensor]

    @property
    def files(self) -> list[Path]:
        return sorted({tensor.path for tensor in self.tensors.values()})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that most of the weights have, or had before they were quantized."""
        if self.quantization:
            return self.quantization.dtype
        return commonest_dtype(self.tensors.values(), COMPUTE_DTYPES.values())


@dataclass(frozen=True)
class Source:
    location: Location
    # None for a single model.
    pipeline_index: dict[str, Any] | None
    models: dict[str, StoredModel]
    # Schedulers, tokenizers and the like: name -> class.
    accessories: dict[str, Any]
    # False if some weights are known only from headers on the hub.
    is_here: bool = True

    @classmethod
    def open(
        cls, model: StrPath, options: HubOptions | None = None, headers_only: bool = False, model_class: Any = None
    ) -> Source:
        """With `model_class`, the folder is read as that one model, whatever its config names."""
        location = Location(model, options or HubOptions())
        if model_class:
            location.fetch_small_files([])
        index, found = (None, {structure.ALONE: model_class}) if model_class else list_components(location)
        return cls._read(location, index, found, headers_only)

    def downloaded(self) -> Source:
        found = {name: stored.model_class for name, stored in self.models.items()} | self.accessories
        return self._read(self.location, self.pipeline_index, found, headers_only=False)

    @classmethod
    def _read(
        cls, location: Location, index: dict[str, Any] | None, found: dict[str, Any], headers_only: bool
    ) -> Source:
        model_classes = {name: kind for name, kind in found.items() if issubclass(kind, nn.Module)}
        listings = {name: _Listing(location, name, kind) for name, kind in model_classes.items()}
        if not headers_only:
            location.fetch([path for listing in listings.values() for path in listing.files])
        models = {name: listing.read() for name, listing in listings.items()}
        accessories = {name: kind for name, kind in found.items() if name not in models}
        return cls(location, index, models, accessories, is_here=not (headers_only and location.is_hub))

    @property
    def dtype(self) -> torch.dtype:
        """The denoiser's, since a pipeline computes in one dtype."""
        return self.models[max(self.models, key=structure.is_denoiser)].dtype

    def folder_of(self, component: str) -> Path:
        return folder_of(self.location, component)


def list_components(location: Location) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    if (location.folder / PIPELINE_INDEX).is_file():
        index = read_json_object(location.folder / PIPELINE_INDEX)
        classes.find_class("diffusers", index.get("_class_name"))
        entries = {
            name: entry
            for name, entry in index.items()
            if name.isidentifier() and not name.startswith("_") and isinstance(entry, list) and len(entry) == 2
        }
        found = {name: classes.find_class(*entry) for name, entry in entries.items() if isinstance(entry[0], str)}
        if not any(issubclass(kind, nn.Module) for kind in found.values()):
            raise DqcError(f"{location.folder / PIPELINE_INDEX} lists no model. Restore it, or download it again.")
        location.fetch_small_files(list(found))
        return index, found
    if not (location.folder / MODEL_CONFIG).is_file():
        raise DqcError(
            f"{location.name} has neither {PIPELINE_INDEX} nor {MODEL_CONFIG}, so it is not a diffusers model. "
            "Name the folder that holds one of them."
        )
    location.fetch_small_files([])
    config = read_json_object(location.folder / MODEL_CONFIG)
    architectures = config.get("architectures")
    if "_class_name" not in config and isinstance(architectures, list) and architectures:
        return None, {structure.ALONE: classes.find_class("transformers", architectures[0])}
    if not issubclass(model_class := classes.find_class("diffusers", config.get("_class_name")), nn.Module):
        raise DqcError(f"{location.name} holds a {model_class.__name__}, which has no weights. Name a model.")
    return None, {structure.ALONE: model_class}


def folder_of(location: Location, component: str) -> Path:
    """Early pipelines keep every component's files at the top."""
    own = location.folder / component
    return own if own.is_dir() else location.folder


class _Listing:
    """One model's config and the files that should hold its weights."""

    def __init__(self, location: Location, name: str, model_class: Any) -> None:
        self.location, self.model_class = location, model_class
        self.folder = folder_of(location, name)
        if not (self.folder / MODEL_CONFIG).is_file():
            raise DqcError(f"{location.folder / name / MODEL_CONFIG} is missing. Copy or download the model again.")
        self.config = read_json_object(self.folder / MODEL_CONFIG)
        stored = self.config.get(CONFIG_KEY)
        is_ours = isinstance(stored, dict) and stored.get("quant_method") == "dqc"
        self.quantization = QuantizationConfig.parse(stored, self.folder / MODEL_CONFIG) if is_ours else None
        library = classes.library_of(model_class)
        variant = location.options.variant
        if self.quantization:
            variant = TRANSFORMERS_VARIANT if library == "transformers" else None
        single, index = (self.folder / file for file in weight_file_names(library, variant))
        self.files = _shards(index) if index.is_file() else [single]

    def read(self) -> StoredModel:
        tensors: dict[str, ReadableTensor] = {}
        for path in self.files:
            if (header := self.location.header(path)) is None:
                raise DqcError(f"{path} is missing. {self._advice()}")
            if twice := tensors.keys() & header.keys():
                raise DqcError(f"{min(twice)} is in two shards of {self.folder}. Copy or download the model again.")
            tensors |= header
        quantization = self.quantization
        if quantization is None and (foreign := self.config.get(CONFIG_KEY)) is not None:
            quantization, tensors = read_foreign(foreign, tensors, self.folder / MODEL_CONFIG)
        return StoredModel(self.model_class, self.folder, self.config, quantization, tensors)

    def _advice(self) -> str:
        present = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if len(self.files) > 1:
            return "The index lists it as a shard: copy or download the model again."
        if present:
            return f"The folder has {present[0]}: if that is a variant such as fp16, name it with --variant (variant=)."
        return (
            "dqc reads safetensors only, because loading .bin or .ckpt files can run code. If you trust those, load "
            "them with from_pretrained and call save_pretrained. If they have a variant, name it with --variant."
        )


def _shards(index_path: Path) -> list[Path]:
    weight_map = read_json_object(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DqcError(f"{index_path} lists no tensors. Copy or download the model again.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors") or "\0" in name:
            raise DqcError(f"{index_path} points at {name!r}, which is not a shard beside it. Do not trust this copy.")
    return [index_path.with_name(name) for name in sorted(set(weight_map.values()))]
