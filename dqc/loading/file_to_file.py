"""What `dqc quantize` does: plan, calibrate if the recipe asks for it, and write."""

from __future__ import annotations

from pathlib import Path

import torch

from dqc.backends.hardware import best_device, parse_device
from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.foreign.export_layouts import layout_named
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.model_files import SHARD_BYTES
from dqc.checkpoint.single_file import open_source
from dqc.generation.offload import Offload
from dqc.io.text import StrPath
from dqc.loading.dtypes import DtypesLike, parse_dtypes
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_comfyui import write_for_comfyui
from dqc.loading.to_files import write_to_files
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
