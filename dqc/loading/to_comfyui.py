"""From a load plan to ComfyUI's files, one for each denoiser, with no model in memory."""

from __future__ import annotations

import logging
import re
from pathlib import Path

import torch

from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.lora import MergedTensor, parse_loras
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.new_checkpoint import new_checkpoint
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.io.disk import require_room
from dqc.io.publish import only_with_force, publish_files
from dqc.loading.comfyui_file import ComfyFile
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_files import input_paths, unchanged_inputs
from dqc.loading.to_memory import provenance_of, ready_to_stream
from dqc.models.components import is_denoiser
from dqc.planning.selection import chosen_layers

logger = logging.getLogger(__name__)


def write_for_comfyui(load_plan: LoadPlan, out: Path, device: torch.device, force: bool, offload: Offload) -> LoadPlan:
    """`out` is a folder, or the .safetensors file itself. Return the plan as calibration left it."""
    provenance, inputs = provenance_of(load_plan), input_paths(load_plan.source)
    _require_no_merge_outside_denoisers(load_plan)
    file_names = _file_names(load_plan, provenance)
    size = sum(load_plan.streams[component].nbytes for component in file_names)
    if out.suffix.lower() != ".safetensors":
        output = new_checkpoint(out, size, provenance, force, inputs, ComfyUI.name)
    elif len(file_names) == 1:
        file_names = dict.fromkeys(file_names, out.name)
        inputs += [lora.path for lora in parse_loras(load_plan.lora)]
        output = publish_files(out, only_with_force(out, force), inputs)
    else:
        raise DqcError(
            f"ComfyUI takes {' and '.join(file_names)} as a file each. Pass -o FOLDER, or choose one with --subfolder."
        )
    with output as staging:
        require_room(staging.folder, size, out)
        load_plan = ready_to_stream(load_plan, device, offload)
        with unchanged_inputs(load_plan):
            for component, name in file_names.items():
                ComfyFile(load_plan.streams[component], device).write(staging.folder / name, provenance)
    specs = (spec for _, _, spec in chosen_layers(load_plan.selection))
    if any(spec.method == "fp8" and spec.activations and not spec.static_activations for spec in specs):
        logger.warning(
            "ComfyUI casts FP8 activations without a scale, so it clips them at ±448, which dqc does not. If its "
            "pictures suffer, calibrate scales with `static_activations: true` in a recipe, or pass --weight-only."
        )
    return load_plan


def _require_no_merge_outside_denoisers(load_plan: LoadPlan) -> None:
    for component, stream in load_plan.streams.items():
        if not is_denoiser(component, stream.model) and any(
            isinstance(t, MergedTensor) for t in stream.stored.values()
        ):
            raise DqcError(
                f"A LoRA changes the {component}, and ComfyUI's file holds the denoiser alone. To merge only the "
                "denoiser's part, aim it there: --lora FILE@transformer."
            )


def _file_names(load_plan: LoadPlan, provenance: Provenance) -> dict[str, str]:
    """ComfyUI lists the files of all models together, so a name says which this is."""
    model = re.sub(r"[^\w.-]+", "_", Path(provenance.base_model or "model").name.removesuffix(".safetensors"))
    denoisers = load_plan.source.denoisers
    stem = f"{model.lstrip('.')}-{load_plan.recipe.method}"
    return {name: f"{stem}-{name}.safetensors" if len(denoisers) > 1 else f"{stem}.safetensors" for name in denoisers}
