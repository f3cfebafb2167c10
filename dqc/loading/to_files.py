"""Write a checkpoint, from file to file or from live models."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dqc.checkpoint import classes, manifest, model_files
from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.journal import Journal, discard_work
from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, weight_file_names
from dqc.checkpoint.location import NOT_SMALL_FILES
from dqc.checkpoint.source import MODEL_CONFIG, PIPELINE_INDEX, Source
from dqc.checkpoint.tensor_files import pieces_of
from dqc.errors import DqcError
from dqc.io.keys import key_of, source_digest
from dqc.io.publish import require_room, staged_folder
from dqc.io.text import json_text
from dqc.loading.load_plan import LoadPlan
from dqc.planning import convert, structure
from dqc.planning.plan import weight_bytes
from dqc.planning.selection import chosen_layers

SHARD_BYTES = 5 * 10**9


def write_to_files(load_plan: LoadPlan, folder: Path, device: torch.device, shard_bytes: int) -> None:
    """From file to file, into the folder of a `new_checkpoint`."""
    source, layout = load_plan.source, load_plan.layout
    choices = (
        repr(chosen_layers(load_plan.selection)),
        load_plan.recipe.calibration.model_dump(),
        layout and layout.name,
    )
    key = key_of(source_digest(), source_key(source), lora_key(load_plan.lora), load_plan.dtype, choices, shard_bytes)
    journal = Journal(folder, key)
    for name, stored in source.models.items():
        stream = load_plan.streams.get(name)
        pieces = journal.unfinished(
            name, stream.pieces(device) if stream else starmap(pieces_of, stored.tensors.items())
        )
        if stream is None:
            model_files.copy_model(folder, name, stored, pieces, shard_bytes)
        elif layout and name in load_plan.selection:
            model_files.export_model(folder, name, stream.model, pieces, layout, shard_bytes)
        else:
            model_files.write_model(folder, name, stream.model, pieces, shard_bytes)
    journal.close()
    _copy_small_files(source, folder)
    if source.pipeline_index is not None:
        _write_index(folder, source.pipeline_index)


def write_live(pipe_or_module: Any, out: Path, force: bool, shard_bytes: int) -> None:
    models = structure.models_of(pipe_or_module)
    ours = {name: model for name, model in models.items() if structure.is_denoiser(name) or convert.quant_layers(model)}
    for name, model in models.items():
        _require_rebuildable(name or "The model", model, compare_tensors=name in ours)
    with new_checkpoint(out, sum(map(weight_bytes, models.values())), force) as folder:
        discard_work(folder)
        for name, model in ours.items():
            model_files.write_model(folder, name, model, model_files.whole_tensors(model), shard_bytes)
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
        model_files.write_model(Path(staging), structure.ALONE, model, model_files.whole_tensors(model), shard_bytes)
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
        model_files.write_model(folder, name, model, model_files.whole_tensors(model), SHARD_BYTES)
    manifest.seal(folder)


@contextmanager
def new_checkpoint(out: Path, size: int, force: bool, sources: tuple[Path, ...] = ()) -> Iterator[Path]:
    with staged_folder(out, manifest.MANIFEST, force, sources) as folder:
        require_room(folder, size - sum(path.stat().st_size for path in folder.rglob("*.safetensors")), out)
        with manifest.flushing(folder):
            yield folder
        manifest.seal(folder)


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
