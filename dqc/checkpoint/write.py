"""Write a checkpoint, from file to file or from live models."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc import convert, progress, structure
from dqc.checkpoint import classes, manifest
from dqc.checkpoint.blueprint import Blueprint
from dqc.checkpoint.foreign.export import Layout
from dqc.checkpoint.layout import CONFIG_KEY, TRANSFORMERS_VARIANT, disk_tensors, weight_file_names
from dqc.checkpoint.location import NOT_SMALL_FILES
from dqc.checkpoint.source import MODEL_CONFIG, PIPELINE_INDEX, Source, StoredModel
from dqc.checkpoint.stream import COPY_PIECE, Piece
from dqc.checkpoint.tensor_files import StoredTensor, create_file
from dqc.errors import DqcError
from dqc.files import format_bytes, json_text, staged_folder
from dqc.plan import weight_bytes

SHARD_BYTES = 5 * 10**9


def write_blueprint(blueprint: Blueprint, folder: Path, device: torch.device, shard_bytes: int) -> None:
    """From file to file, into the folder of a `new_checkpoint`."""
    source = blueprint.source
    for name, stored in source.models.items():
        stream = blueprint.streams.get(name)
        if stream and blueprint.layout and name in blueprint.selection:
            _export_model(folder, name, stream.model, stream.pieces(device), blueprint.layout, shard_bytes)
        elif stream:
            _write_model(folder, name, stream.model, stream.pieces(device), shard_bytes)
        else:
            _copy_model(folder, name, stored, shard_bytes)
    _copy_small_files(source, folder)
    if source.pipeline_index is not None:
        _write_index(folder, source.pipeline_index)


def write_live(pipe_or_module: Any, out: Path, force: bool, shard_bytes: int) -> None:
    models = structure.models_of(pipe_or_module)
    ours = {name: model for name, model in models.items() if structure.is_denoiser(name) or convert.quant_layers(model)}
    for name, model in models.items():
        _require_rebuildable(name or "The model", model, compare_tensors=name in ours)
    with new_checkpoint(out, sum(map(weight_bytes, models.values())), force) as folder:
        for name, model in ours.items():
            _write_model(folder, name, model, _whole_tensors(model), shard_bytes)
        if structure.ALONE not in models:
            for name, component in pipe_or_module.components.items():
                if component is not None and name not in ours:
                    component.save_pretrained(folder / name)
            pipe_or_module.save_config(folder)
            _write_index(folder, pipe_or_module.load_config(folder))


def write_in_place(model: nn.Module, folder: Path, shard_bytes: int) -> None:
    """As `save_pretrained` does: into a folder that may hold other things, replacing an earlier model's files."""
    _require_rebuildable("The model", model, compare_tensors=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        _write_model(Path(staging), structure.ALONE, model, _whole_tensors(model), shard_bytes)
        library = classes.library_of(type(model))
        single, index = weight_file_names(library, TRANSFORMERS_VARIANT if library == "transformers" else None)
        for earlier in (MODEL_CONFIG, index, single, f"{Path(single).stem}-*-of-*.safetensors"):
            for path in folder.glob(earlier):
                path.unlink()
        for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == MODEL_CONFIG):
            path.replace(folder / path.name)


def write_models(models: Mapping[str, nn.Module], folder: Path) -> None:
    """Each into a folder of its name, with one manifest for all."""
    for name, model in models.items():
        _write_model(folder, name, model, _whole_tensors(model), SHARD_BYTES)
    manifest.seal(folder)


def _whole_tensors(model: nn.Module) -> Iterator[Piece]:
    return (Piece(name, 0, tensor) for name, tensor in disk_tensors(model).items())


@contextmanager
def new_checkpoint(out: Path, size: int, force: bool, sources: tuple[Path, ...] = ()) -> Iterator[Path]:
    with staged_folder(out, manifest.MANIFEST, force, sources) as folder:
        if size > (free := shutil.disk_usage(folder).free):
            raise DqcError(f"{out} needs {format_bytes(size)}, but its disk has {format_bytes(free)} free. Make room.")
        with manifest.flushing(folder):
            yield folder
        manifest.seal(folder)


def _write_model(root: Path, name: str, model: nn.Module, pieces: Iterable[Piece], shard_bytes: int) -> None:
    _write_files(root, name, type(model), classes.config_of(model), disk_tensors(model), pieces, shard_bytes)


def _export_model(
    root: Path, name: str, model: nn.Module, pieces: Iterable[Piece], layout: Layout, shard_bytes: int
) -> None:
    layers = convert.quant_layers(model)

    def exported(own: Iterable[Piece]) -> Iterator[Piece]:
        for piece in own:
            layer, _, field = piece.name.rpartition(".")
            yield from layout.pieces(piece, field, layers[layer].spec) if layer in layers else [piece]

    shapes = {piece.name: piece.values for piece in exported(_whole_tensors(model))}
    config = classes.config_of(model) | {CONFIG_KEY: layout.config(model)}
    _write_files(root, name, type(model), config, shapes, exported(pieces), shard_bytes)


def _copy_model(root: Path, name: str, stored: StoredModel, shard_bytes: int) -> None:
    """Tensor by tensor, which also gives a variant's files their plain names."""
    shapes = {key: torch.empty(t.shape, dtype=t.dtype, device="meta") for key, t in stored.tensors.items()}
    pieces = (
        Piece(key, start, tensor.read(start, min(start + COPY_PIECE, tensor.numel)))
        for key, tensor in stored.tensors.items()
        for start in range(0, tensor.numel, COPY_PIECE)
    )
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


def _copy_small_files(source: Source, folder: Path) -> None:
    top = source.location.folder
    copies = {path: folder / path.name for pattern in ("LICENSE*", "NOTICE*") for path in top.glob(pattern)}
    for name, kind in source.accessories.items():
        own = source.folder_of(name)
        paths = own.rglob("*") if own != top else top.glob(getattr(kind, "config_name", "*"))
        copies |= {path: folder / name / path.relative_to(own) for path in paths}
    for path, copy in copies.items():
        if path.is_file() and not any(fnmatch(path.name, pattern) for pattern in NOT_SMALL_FILES):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _write_index(folder: Path, index: dict[str, Any]) -> None:
    kept = {key: value for key, value in index.items() if key not in ("_name_or_path", "_module")}
    (folder / PIPELINE_INDEX).write_text(json_text(kept))


def _require_rebuildable(label: str, model: nn.Module, compare_tensors: bool) -> None:
    if any(parameter.is_meta for parameter in model.parameters()) or _offloads_to_disk(model):
        raise DqcError(f"{label} is offloaded, so its weights are not at hand. Save it before offloading.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise DqcError(f"{label} has LoRA adapters, which a checkpoint does not hold. Call unload_lora_weights().")
    if not compare_tensors:
        return
    config = classes.config_of(model)
    fresh = classes.build_on_meta(classes.find_class(classes.library_of(type(model)), type(model).__name__), config)
    layers = convert.quant_layers(model)
    ours = model.state_dict().keys() - {f"{name}.{field}" for name, layer in layers.items() for field in layer.fields}
    if odd := sorted((ours | {f"{name}.weight" for name in layers}) ^ fresh.state_dict().keys()):
        raise DqcError(
            f"{label} differs from what its config builds (at {odd[0]}), so it could not be loaded again. "
            "Save it before changing its structure, as fuse_qkv_projections() does."
        )


def _offloads_to_disk(model: nn.Module) -> bool:
    """Group offloading to disk leaves uninitialized memory in the parameters' place."""
    hooks = (
        hook for m in model.modules() for hook in getattr(getattr(m, "_diffusers_hook", None), "hooks", {}).values()
    )
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks)
