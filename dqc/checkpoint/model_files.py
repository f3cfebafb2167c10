"""One model's files: its shards, their index, and its config."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint.configs import config_of
from dqc.checkpoint.foreign.export import FolderLayout
from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, disk_tensors, weight_file_names
from dqc.checkpoint.location import GENERATION_CONFIG, MODEL_CONFIG
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import Piece, StoredTensor, create_file
from dqc.io import progress
from dqc.io.text import json_text
from dqc.layers import quant_layers
from dqc.models import classes
from dqc.models.classes import CONFIG_KEY

SHARD_BYTES = 5 * 10**9
# With it, no other tool's file of the same tensors has the same header.
METADATA = {"writer": "dqc"}


def whole_tensors(model: nn.Module) -> Iterator[Piece]:
    return (Piece(name, 0, tensor) for name, tensor in disk_tensors(model).items())


@dataclass(frozen=True)
class ModelWriter:
    folder: Path
    shard_bytes: int = SHARD_BYTES
    # Hears of each place that was written to.
    note: Callable[[StoredTensor], None] = lambda place: None

    def write(self, model: nn.Module, pieces: Iterable[Piece] | None = None) -> None:
        """In dqc's format. Without `pieces`, the model holds its own tensors."""
        self._write(type(model), config_of(model), disk_tensors(model), pieces or whole_tensors(model))
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(self.folder / GENERATION_CONFIG)

    def export(self, model: nn.Module, pieces: Iterable[Piece], layout: FolderLayout) -> None:
        layers = quant_layers(model)

        def exported(own: Iterable[Piece]) -> Iterator[Piece]:
            for piece in own:
                layer, _, field = piece.name.rpartition(".")
                yield from layout.pieces(piece, field, layers[layer].spec) if layer in layers else [piece]

        shapes = {piece.name: piece.values for piece in exported(whole_tensors(model))}
        config = config_of(model) | {CONFIG_KEY: layout.config(model)}
        self._write(type(model), config, shapes, exported(pieces))

    def copy(self, stored: StoredModel, pieces: Iterable[Piece]) -> None:
        """Tensor by tensor, which also gives a variant's files their plain names."""
        shapes = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in stored.tensors.items()}
        self._write(stored.model_class, stored.config, shapes, pieces)

    def _write(
        self, model_class: type, config: dict[str, Any], tensors: Mapping[str, Tensor], pieces: Iterable[Piece]
    ) -> None:
        self.folder.mkdir(exist_ok=True)
        library = classes.library_of(model_class)
        variant = TRANSFORMERS_VARIANT if library == "transformers" and config.get(CONFIG_KEY) else None
        places = _create_shards(self.folder, *weight_file_names(library, variant), tensors, self.shard_bytes)
        with progress.task(f"Writing {model_class.__name__}", sum(t.nbytes for t in tensors.values())) as advance:
            for key, start, values in pieces:
                places[key].write(start, values)
                self.note(places[key])
                advance(values.nbytes)
        # Last, so that a folder which was cut short has no config to be loaded by.
        (self.folder / MODEL_CONFIG).write_text(json_text(config))


def _create_shards(
    folder: Path, single_name: str, index_name: str, tensors: Mapping[str, Tensor], shard_bytes: int
) -> dict[str, StoredTensor]:
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, tensor in sorted(tensors.items()):
        if shards[-1] and used + tensor.nbytes > shard_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    if len(shards) == 1:
        return create_file(folder / single_name, shards[0], METADATA)
    places: dict[str, StoredTensor] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{Path(single_name).stem}-{number:05}-of-{len(shards):05}.safetensors"
        places |= create_file(folder / name, shard, METADATA)
    index = {
        "metadata": {"total_size": sum(place.nbytes for place in places.values())},
        "weight_map": {name: place.path.name for name, place in places.items()},
    }
    (folder / index_name).write_text(json_text(index))
    return places
