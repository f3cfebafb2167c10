"""What `dqc quantize` does: from a source to a checkpoint, with no model in memory."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

import torch

from dqc.backends.hardware import best_device, parse_device
from dqc.checkpoint.components import write_pipeline_index
from dqc.checkpoint.configs import load_generation_config
from dqc.checkpoint.foreign.export import FolderLayout
from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.foreign.layouts import layout_named
from dqc.checkpoint.journal import Journal
from dqc.checkpoint.layout import DTYPES_KEY, dtype_name
from dqc.checkpoint.location import GENERATION_CONFIG, NOT_SMALL_FILES, HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.model_card import CardFacts, Proof
from dqc.checkpoint.model_files import SHARD_BYTES, ModelWriter
from dqc.checkpoint.new_checkpoint import new_checkpoint
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.tuning import check_weights
from dqc.generation.offload import Offload
from dqc.io.text import StrPath, json_text
from dqc.loading.dtypes import DtypesLike, dtype_of, parse_dtypes
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_comfyui import write_for_comfyui
from dqc.loading.to_memory import ready_to_stream
from dqc.models.components import main_component
from dqc.plan import Plan
from dqc.planning.recipe import Recipe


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
    prove: Callable[[LoadPlan], Proof] | None = None,
) -> Plan:
    """Without `out`, a dry run. Either way, all that can be refused is refused before weights are downloaded.

    `prove` gives the model card its section on quality, or refuses the plan.
    """
    dtype, device = None if dtype is None else parse_dtypes(dtype), parse_device(device or best_device())
    foreign = layout_named(layout, recipe)
    load_plan = LoadPlan.of(open_source(model, options, headers_only=True), recipe, dtype, lora, foreign)
    if recipe.tuned_for:
        check_weights(load_plan.provenance, dtype_of(load_plan.dtype, main_component(load_plan.source.kinds)))
    proof = prove(load_plan) if prove else None
    if isinstance(foreign, ComfyUI):
        return write_for_comfyui(load_plan, out and out.expanduser(), device, force, Offload.parse(offload), proof)
    if out is not None:
        load_plan = _write_checkpoint(
            load_plan, out.expanduser(), device, force, shard_bytes, Offload.parse(offload), proof
        )
    return load_plan.plan


def _write_checkpoint(
    load_plan: LoadPlan,
    out: Path,
    device: torch.device,
    force: bool,
    shard_bytes: int,
    offload: Offload,
    proof: Proof | None,
) -> LoadPlan:
    """Return the plan as calibration left it."""
    layout = load_plan.layout.name if load_plan.layout else "dqc"
    facts = CardFacts.of(load_plan.source, proof)
    with new_checkpoint(
        out, load_plan.plan.bytes, load_plan.provenance, force, load_plan.input_paths, layout, facts
    ) as staging:
        load_plan = ready_to_stream(load_plan, device, offload)
        key = load_plan.input_key, load_plan.dtype, load_plan.choices.key, load_plan.recipe.to_dict(), layout
        with load_plan.unchanged_inputs(), load_plan.verifying(load_plan.source.models):
            _write(load_plan, staging.folder, Journal(staging, (key, shard_bytes)), device, shard_bytes)
    return load_plan


def _write(load_plan: LoadPlan, folder: Path, journal: Journal, device: torch.device, shard_bytes: int) -> None:
    source, layout = load_plan.source, load_plan.layout
    for name, stored in source.models.items():
        writer, stream = ModelWriter(folder / name, shard_bytes, journal.note), load_plan.stream(name)
        if name not in load_plan.changed:
            writer.copy(stored, journal.unfinished(name, stream.pieces_as_stored(stored)))
        elif isinstance(layout, FolderLayout) and name in load_plan.choices.selection:
            writer.export(stream.model, journal.unfinished(name, stream.pieces(device)), layout)
        else:
            load_generation_config(stream.model, stored)
            writer.write(stream.model, journal.unfinished(name, stream.pieces(device)))
    _copy_small_files(source, folder)
    if source.pipeline_index is not None:
        dtypes = {name: dtype_name(dtype_of(load_plan.dtype, name)) for name in source.models}
        write_pipeline_index(folder, source.pipeline_index | {DTYPES_KEY: dtypes})


def _copy_small_files(source: Source, folder: Path) -> None:
    top = source.location.folder
    copies = {path: folder / path.name for pattern in ("LICENSE*", "NOTICE*") for path in top.glob(pattern)}
    copies |= {
        stored.generation_config_path: folder / name / GENERATION_CONFIG for name, stored in source.models.items()
    }
    for name, kind in source.accessories.items():
        own = source.folder_of(name)
        paths = own.rglob("*") if own != top else top.glob(getattr(kind, "config_name", "*"))
        copies |= {path: folder / name / path.relative_to(own) for path in paths}
    for path, copy in copies.items():
        is_hidden = any(part.startswith(".") for part in copy.relative_to(folder).parts)
        if path.is_file() and not is_hidden and not any(fnmatch(path.name, pattern) for pattern in NOT_SMALL_FILES):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    if source.scheduler_settings:
        (folder / "scheduler" / source.accessories["scheduler"].config_name).write_text(
            json_text(source.scheduler_config(), allow_nan=True)
        )
