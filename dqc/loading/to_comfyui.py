"""From a load plan to ComfyUI's files, one for each denoiser, with no model in memory."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint.configs import config_of
from dqc.checkpoint.foreign.export_comfyui import ComfyUI, flag_tensors, layer_pieces
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.lazy_tensors import Run, splice
from dqc.checkpoint.lora import parse_loras
from dqc.checkpoint.maker_names import Rows, maker_tensors
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.new_checkpoint import new_checkpoint
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, create_file, pieces_of
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.io import progress
from dqc.io.disk import require_room
from dqc.io.publish import only_with_force, publish_files
from dqc.layers.weight_pieces import require_finite
from dqc.loading.load_plan import LoadPlan
from dqc.loading.stream import Stream
from dqc.loading.to_memory import ready_to_stream
from dqc.models import classes
from dqc.quant_methods.weight import Fields, empty_fields, field_blocks, part_of


def write_for_comfyui(load_plan: LoadPlan, out: Path, device: torch.device, force: bool, offload: Offload) -> LoadPlan:
    """`out` is a folder, or the .safetensors file itself. Return the plan as calibration left it."""
    provenance, inputs = load_plan.provenance, load_plan.input_paths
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
        with load_plan.unchanged_inputs(), load_plan.verifying(file_names):
            for component, name in file_names.items():
                ComfyFile(load_plan.streams[component], device).write(staging.folder / name, provenance)
    return load_plan


def _require_no_merge_outside_denoisers(load_plan: LoadPlan) -> None:
    for component in load_plan.changes:
        if component not in load_plan.source.denoisers:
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


class ComfyFile:
    """One denoiser's stream as a file. Layers that the original checkpoint fuses are stacked as they are read."""

    def __init__(self, stream: Stream, device: torch.device) -> None:
        self.stream, self.device = stream, device
        self.specs = {f"{name}.weight": layer.spec for name, layer in stream.to_quantize.items()}
        self.targets = disk_tensors(stream.model)
        self.tensors = maker_tensors(classes.build_on_meta(type(stream.model), config_of(stream.model)))

    def write(self, path: Path, provenance: Provenance) -> None:
        shapes = flag_tensors(self.stream.model)
        for name, parts in self.tensors.items():
            shapes |= self._shapes(name, parts)
        places = create_file(path, shapes, {"dqc": provenance.model_dump_json()})
        with progress.task(f"Writing {path.name}", sum(place.nbytes for place in places.values())) as advance:
            for name, parts in self.tensors.items():
                for key, start, values in self._pieces(name, parts):
                    places[key].write(start, values)
                    advance(values.nbytes)

    def _shapes(self, name: str, parts: Sequence[Rows]) -> Mapping[str, Tensor]:
        shape = self._stacked(parts).shape
        if (spec := self.specs.get(parts[0].name)) is None:
            return {name: self.targets[parts[0].name].new_empty(shape, device="meta")}
        blank = empty_fields(spec, shape[0], shape[1], "meta")
        return {piece.name: piece.values for piece in layer_pieces(_layer_of(name), spec, shape, [blank])}

    def _pieces(self, name: str, parts: Sequence[Rows]) -> Iterator[Piece]:
        source = self._stacked(parts)
        if spec := self.specs.get(parts[0].name):
            yield from layer_pieces(_layer_of(name), spec, source.shape, self._quantized_bands(parts, source.shape[1]))
            return
        for piece in pieces_of(name, source):
            require_finite(parts[0].name, values := piece.values.to(self.targets[parts[0].name].dtype))
            yield piece._replace(values=values)

    def _quantized_bands(self, parts: Sequence[Rows], columns: int) -> Iterator[Fields]:
        for name, start, stop in parts:
            blocks = field_blocks(self.specs[name])
            for first, fields in self.stream.bands(_layer_of(name), self.device):
                if rows := range(max(start - first, 0), min(stop - first, len(fields["weight_codes"]))):
                    yield {field: part_of(t, blocks[field], rows, range(columns)) for field, t in fields.items()}

    def _stacked(self, parts: Sequence[Rows]) -> ReadableTensor:
        row_shape = self.stream.stored[parts[0].name].shape[1:]
        width = math.prod(row_shape)
        runs = [Run(self.stream.stored[name], start * width, stop * width) for name, start, stop in parts]
        return splice(runs, (sum(part.stop - part.start for part in parts), *row_shape))


def _layer_of(weight: str) -> str:
    return weight.removesuffix(".weight")
