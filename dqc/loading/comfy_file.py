"""Write streams as one of ComfyUI's files. Layers that the original checkpoint fuses are stacked as they are read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint.configs import config_of
from dqc.checkpoint.foreign.comfy_models import comfy_tensors
from dqc.checkpoint.foreign.export_comfyui import layer_pieces
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.lazy_tensors import Run, splice
from dqc.checkpoint.maker_names import Rows, family_of, matches
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, create_file, pieces_of
from dqc.io import progress
from dqc.layers.weight_pieces import require_finite
from dqc.loading.stream import Stream
from dqc.models import classes
from dqc.quant_methods.weight import Fields, empty_fields, field_blocks, part_of


@dataclass(frozen=True)
class ComfyFile:
    streams: Sequence[Stream]
    # Tensors that no stream has.
    extras: dict[str, Tensor]
    header: dict[str, str]

    def write(self, path: Path, device: torch.device) -> None:
        models = [_RenamedStream(stream, device) for stream in self.streams]
        shapes = self.extras | {name: blank for model in models for name, blank in model.shapes()}
        places = create_file(path, shapes, self.header)
        extras = (Piece(name, 0, values) for name, values in self.extras.items() if values.numel())
        with progress.task(f"Writing {path.name}", sum(place.nbytes for place in places.values())) as advance:
            for name, start, values in chain(extras, *(model.pieces() for model in models)):
                places[name].write(start, values)
                advance(values.nbytes)


class _RenamedStream:
    def __init__(self, stream: Stream, device: torch.device) -> None:
        self.stream, self.device = stream, device
        self.specs = {f"{name}.weight": layer.spec for name, layer in stream.to_quantize.items()}
        self.targets = disk_tensors(stream.model)
        tensors = comfy_tensors(classes.build_on_meta(type(stream.model), config_of(stream.model)))
        # The stream has neither a tied tensor's second name, nor what was pruned.
        self.tensors = {name: parts for name, parts in tensors.items() if parts[0].name in stream.stored}
        family = family_of(type(stream.model))
        self.flattened = family.flattened if family else None

    def shapes(self) -> Iterator[tuple[str, Tensor]]:
        for name, parts in self.tensors.items():
            yield from self._shapes(name, parts).items()

    def pieces(self) -> Iterator[Piece]:
        for name, parts in self.tensors.items():
            yield from self._pieces(name, parts)

    def _shapes(self, name: str, parts: Sequence[Rows]) -> Mapping[str, Tensor]:
        shape = self._stacked(parts).shape
        if matches(self.flattened, name):
            shape = (math.prod(shape),)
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
