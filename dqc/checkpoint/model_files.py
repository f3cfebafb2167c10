"""One model's files: its shards, their index, and its config."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint import classes
from dqc.checkpoint.foreign.export import Layout
from dqc.checkpoint.layout import CONFIG_KEY, TRANSFORMERS_VARIANT, disk_tensors, weight_file_names
from dqc.checkpoint.source import MODEL_CONFIG, StoredModel
from dqc.checkpoint.tensor_files import Piece, StoredTensor, create_file
from dqc.io import progress
from dqc.io.text import json_text
from dqc.planning import convert


def whole_tensors(model: nn.Module) -> Iterator[Piece]:
    return (Piece(name, 0, tensor) for name, tensor in disk_tensors(model).items())


def write_model(root: Path, name: str, model: nn.Module, pieces: Iterable[Piece], shard_bytes: int) -> None:
    _write_files(root, name, type(model), classes.config_of(model), disk_tensors(model), pieces, shard_bytes)


def export_model(
    root: Path, name: str, model: nn.Module, pieces: Iterable[Piece], layout: Layout, shard_bytes: int
) -> None:
    layers = convert.quant_layers(model)

    def exported(own: Iterable[Piece]) -> Iterator[Piece]:
        for piece in own:
            layer, _, field = piece.name.rpartition(".")
            yield from layout.pieces(piece, field, layers[layer].spec) if layer in layers else [piece]

    shapes = {piece.name: piece.values for piece in exported(whole_tensors(model))}
    config = classes.config_of(model) | {CONFIG_KEY: layout.config(model)}
    _write_files(root, name, type(model), config, shapes, exported(pieces), shard_bytes)


def copy_model(root: Path, name: str, stored: StoredModel, pieces: Iterable[Piece], shard_bytes: int) -> None:
    """Tensor by tensor, which also gives a variant's files their plain names."""
    shapes = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in stored.tensors.items()}
    _write_files(root, name, stored.model_class, stored.config, shapes, pieces, shard_bytes)


def _write_files(
    root: Path,
    name: str,
    model_class: type,
    config: dict[str, Any],
    tensors: Mapping[str, Tensor],
    pieces: Iterable[Piece],
    shard_bytes: int,
) -> None:
    folder = root / name
    folder.mkdir(exist_ok=True)
    library = classes.library_of(model_class)
    variant = TRANSFORMERS_VARIANT if library == "transformers" and config.get(CONFIG_KEY) else None
    places = _create_shards(folder, *weight_file_names(library, variant), tensors, shard_bytes)
    with progress.task(f"Writing {name}", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        for key, start, values in pieces:
            places[key].write(start, values)
            advance(values.nbytes)
    # Last, so that a folder which was cut short has no config to be loaded by.
    (folder / MODEL_CONFIG).write_text(json_text(config))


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
        return create_file(folder / single_name, shards[0])
    places: dict[str, StoredTensor] = {}
    for number, shard in enumerate(shards, 1):
        places |= create_file(folder / f"{Path(single_name).stem}-{number:05}-of-{len(shards):05}.safetensors", shard)
    index = {
        "metadata": {"total_size": sum(place.nbytes for place in places.values())},
        "weight_map": {name: place.path.name for name, place in places.items()},
    }
    (folder / index_name).write_text(json_text(index))
    return places
