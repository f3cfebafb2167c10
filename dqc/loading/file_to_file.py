"""What `dqc quantize` does: from a source to a checkpoint, with no model in memory."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import starmap
from pathlib import Path

import torch

from dqc.backends.hardware import best_device, parse_device
from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.foreign.export import FolderLayout
from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.foreign.layouts import layout_named
from dqc.checkpoint.journal import Journal
from dqc.checkpoint.location import NOT_SMALL_FILES, HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.manifest import verifying
from dqc.checkpoint.model_files import SHARD_BYTES, ModelWriter, write_pipeline_index
from dqc.checkpoint.new_checkpoint import new_checkpoint
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import pieces_of
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.io.publish import Staging
from dqc.io.text import StrPath, json_text
from dqc.loading.dtypes import DtypesLike, parse_dtypes
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_comfyui import write_for_comfyui
from dqc.loading.to_memory import provenance_of, quantized_files, ready_to_stream
from dqc.plan import Plan
from dqc.planning.recipe import Recipe
from dqc.planning.selection import chosen_layers


def quantize_files(
    model: StrPath,
    recipe: Recipe,
    out: Path | None,
    options: HubOptions | None = None,
    *,
    dtype: DtypesLike | None = None,
    device: torch.device | str | None = None,
    lora: Loras | None = None,
    layout: str = "dqc",
    force: bool = False,
    shard_bytes: int = SHARD_BYTES,
    offload: str = "auto",
) -> Plan:
    """Without `out`, a dry run. Either way, all that can be refused is refused before weights are downloaded."""
    dtype, device = None if dtype is None else parse_dtypes(dtype), parse_device(device or best_device())
    foreign = layout_named(layout, recipe)
    load_plan = LoadPlan.of(open_source(model, options, headers_only=True), recipe, dtype, lora, foreign)
    if out is not None and isinstance(foreign, ComfyUI):
        load_plan = write_for_comfyui(load_plan, out.expanduser(), device, force, Offload.parse(offload))
    elif out is not None:
        load_plan = write_to_files(load_plan, out.expanduser(), device, force, shard_bytes, Offload.parse(offload))
    return load_plan.plan


def write_to_files(
    load_plan: LoadPlan, out: Path, device: torch.device, force: bool, shard_bytes: int, offload: Offload = Offload.AUTO
) -> LoadPlan:
    """Return the plan as calibration left it."""
    inputs, layout = input_paths(load_plan.source), load_plan.layout.name if load_plan.layout else "dqc"
    with new_checkpoint(out, load_plan.plan.bytes, provenance_of(load_plan), force, inputs, layout) as staging:
        load_plan = ready_to_stream(load_plan, device, offload)
        with unchanged_inputs(load_plan), verifying(quantized_files(load_plan.source)):
            _write(load_plan, staging, device, shard_bytes)
    return load_plan


def input_paths(source: Source) -> list[Path]:
    return [source.location.folder, *(stored.origin for stored in source.models.values())]


@contextmanager
def unchanged_inputs(load_plan: LoadPlan) -> Iterator[None]:
    source = load_plan.source
    before = source_key(source), lora_key(load_plan.lora)
    yield
    if (source_key(source), lora_key(load_plan.lora)) != before:
        raise DqcError(f"{source.location.name} changed while it was being read. Wait for its writer, then run again.")


def _write(load_plan: LoadPlan, staging: Staging, device: torch.device, shard_bytes: int) -> None:
    source, layout = load_plan.source, load_plan.layout
    inputs = source_key(source), lora_key(load_plan.lora)
    choices = repr(chosen_layers(load_plan.selection)), load_plan.recipe.to_dict(), layout and layout.name
    journal = Journal(staging, (inputs, load_plan.dtype, choices, shard_bytes))
    for name, stored in source.models.items():
        writer = ModelWriter(staging.folder / name, shard_bytes, journal.note)
        if (stream := load_plan.streams.get(name)) is None:
            writer.copy(stored, journal.unfinished(name, starmap(pieces_of, stored.tensors.items())))
        elif isinstance(layout, FolderLayout) and name in load_plan.selection:
            writer.export(stream.model, journal.unfinished(name, stream.pieces(device)), layout)
        else:
            writer.write(stream.model, journal.unfinished(name, stream.pieces(device)))
    _copy_small_files(source, staging.folder)
    if source.pipeline_index is not None:
        write_pipeline_index(staging.folder, source.pipeline_index)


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
    if source.scheduler_settings:
        (folder / "scheduler" / source.accessories["scheduler"].config_name).write_text(
            json_text(source.scheduler_config(), allow_nan=True)
        )
