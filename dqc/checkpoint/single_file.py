"""Checkpoints in one file, in their makers' own layouts. diffusers converts them; dqc streams from the result."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from dqc import structure
from dqc.checkpoint import classes
from dqc.checkpoint.layout import COMPUTE_DTYPES
from dqc.checkpoint.location import HubOptions, Location
from dqc.checkpoint.source import Source, StoredModel, folder_of, list_components
from dqc.checkpoint.tensor_files import ReadableTensor, read_header
from dqc.errors import DqcError, first_line
from dqc.files import StrPath


@dataclass(frozen=True, eq=False)
class ConvertedTensor(ReadableTensor):
    """Mostly a view of the mapped file, so its pages can be dropped at any time."""

    values: Tensor

    def read(self, start: int, stop: int) -> Tensor:
        return self.values.reshape(-1)[start:stop]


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
    counts: Counter[Any] = Counter()
    for tensor in header.values():
        counts[tensor.dtype] += tensor.numel
    if not counts or (dtype := counts.most_common(1)[0][0]) not in COMPUTE_DTYPES.values():
        raise DqcError(f"{model} holds no weights, or ones that are quantized already. Start from the original.")
    location = Location(options.config or _usual_config(path), options)
    index, found = list_components(location)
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
    tensors = {name: ConvertedTensor(path, tensor.dtype, tuple(tensor.shape), tensor) for name, tensor in state.items()}
    return StoredModel(type(model), path, classes.config_of(model), None, dict(tensors))
