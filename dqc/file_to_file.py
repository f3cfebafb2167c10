"""What `dqc quantize` does: plan, calibrate if the recipe asks for it, and write."""

from __future__ import annotations

from pathlib import Path

import torch

from dqc.backends.hardware import best_device, parse_device
from dqc.calibration import calibrated
from dqc.checkpoint.blueprint import Blueprint
from dqc.checkpoint.foreign.export_layouts import layout_named
from dqc.checkpoint.layout import parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.write import SHARD_BYTES, new_checkpoint, write_blueprint
from dqc.files import StrPath
from dqc.plan import Plan
from dqc.recipe import Recipe


def quantize_files(
    model: StrPath,
    recipe: Recipe,
    out: Path | None,
    options: HubOptions | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    lora: Loras | None = None,
    layout: str = "dqc",
    force: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> Plan:
    """Without `out`, a dry run. Either way, all that can be refused is refused before weights are downloaded."""
    dtype, device = None if dtype is None else parse_dtype(dtype), parse_device(device or best_device())
    foreign = layout_named(layout, recipe)
    blueprint = Blueprint.draw(open_source(model, options, headers_only=True), recipe, dtype, lora, foreign)
    if out is None:
        return blueprint.plan
    inputs = blueprint.source.location.folder, *(stored.origin for stored in blueprint.source.models.values())
    with new_checkpoint(out.expanduser(), blueprint.plan.bytes, force, inputs) as folder:
        blueprint = calibrated(blueprint.downloaded(), device)
        write_blueprint(blueprint, folder, device, shard_bytes)
    return blueprint.plan
