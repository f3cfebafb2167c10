"""Checkpoints in one file, in their makers' own layouts. diffusers converts them; dqc streams from the result."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from dqc.checkpoint import classes
from dqc.checkpoint.foreign import comfy
from dqc.checkpoint.layout import COMPUTE_DTYPES
from dqc.checkpoint.location import HubOptions, Location
from dqc.checkpoint.source import MODEL_CONFIG, Source, StoredModel, folder_of, list_components
from dqc.checkpoint.tensor_files import DTYPES, HeldTensor, commonest_dtype, read_header
from dqc.errors import DqcError, first_line
from dqc.io.text import StrPath, read_json_object
from dqc.planning import structure


def open_source(model: StrPath, options: HubOptions | None = None, headers_only: bool = False) -> Source:
    """A folder, a hub id, or a single file."""
    path, options = Path(model).expanduser(), options or HubOptions()
    if not path.is_file():
        if options.config:
            raise DqcError(f"--config is for a single-file checkpoint, and {model} is not a file. Leave it out.")
        return Source.open(model, options, headers_only)
    if path.suffix.lower() != ".safetensors":
        raise DqcError(
            f"{model} is not a .safetensors file. dqc reads no other kind, because loading .ckpt or .bin can run "
            "code. For a diffusers model, name its folder."
        )
    header = read_header(path)
    is_quantized, dtype = comfy.is_comfy(path, header), commonest_dtype(header.values(), DTYPES.values())
    if not is_quantized and dtype not in COMPUTE_DTYPES.values():
        raise DqcError(f"{model} holds no weights, or quantized ones with no word on how. Start from the original.")
    location = Location(options.config or _usual_config(path), options)
    index, found = list_components(location)
    if is_quantized:
        name = max(found, key=structure.is_denoiser)
        config = read_json_object(folder_of(location, name) / MODEL_CONFIG)
        return Source(location, None, {structure.ALONE: comfy.read_comfy(path, header, found[name], config)}, {})
    loaded = _convert(path, location, index, found, dtype)
    models = {name: _stored(path, one) for name, one in structure.models_of(loaded).items()}
    if structure.ALONE in models:
        return Source(location, None, models, {})
    accessories = {name: kind for name, kind in found.items() if getattr(loaded, name, None) and name not in models}
    absent = {name: [None, None] for name in found if name not in (*models, *accessories)}
    return replace(Source(location, index, models, accessories), pipeline_index=(index or {}) | absent)


def _usual_config(path: Path) -> str:
    from diffusers.loaders.single_file_utils import fetch_diffusers_config
    from safetensors.torch import load_file

    return fetch_diffusers_config(load_file(path))["pretrained_model_name_or_path"]


def _convert(path: Path, location: Location, index: dict[str, Any] | None, found: dict[str, Any], dtype: Any) -> Any:
    """The whole pipeline if the file holds one, else its denoiser."""
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    shared = {"torch_dtype": dtype, "local_files_only": True}
    try:
        pipeline_class = index and classes.find_class("diffusers", index["_class_name"])
        if pipeline_class and hasattr(pipeline_class, "from_single_file"):
            try:
                return pipeline_class.from_single_file(str(path), config=str(location.folder), **shared)
            except SingleFileComponentError:
                pass
        name = next(name for name in found if structure.is_denoiser(name))
        return found[name].from_single_file(str(path), config=str(folder_of(location, name)), **shared)
    except Exception as error:  # The converters raise anything at a file for another model.
        raise DqcError(
            f"diffusers cannot read {path} as {location.name} ({first_line(error)}). "
            "Name the diffusers model that it is a version of with --config (config=)."
        ) from error


def _stored(path: Path, model: Any) -> StoredModel:
    state = {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
    tensors = {name: HeldTensor.of(path, tensor) for name, tensor in state.items()}
    return StoredModel(type(model), path, classes.config_of(model), None, dict(tensors))
