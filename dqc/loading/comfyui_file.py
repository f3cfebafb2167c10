"""One denoiser's stream as ComfyUI's file. Layers that the maker fuses are stacked as they are read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint.configs import config_of
from dqc.checkpoint.foreign.export_comfyui import flag_tensors, layer_pieces
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.lazy_tensors import Run, splice
from dqc.checkpoint.maker_names import Rows, maker_tensors
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, create_file, pieces_of
from dqc.io import progress
from dqc.layers.weight_pieces import require_finite
from dqc.loading.stream import Stream
from dqc.models import classes
from dqc.quant_methods.weight import Fields, empty_fields, field_blocks, part_of


class ComfyFile:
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
