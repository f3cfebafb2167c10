"""One denoiser's stream as ComfyUI's file. Layers that the maker fuses are stacked as they are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint import classes
from dqc.checkpoint.foreign.export_comfyui import flag_tensors, layer_pieces
from dqc.checkpoint.lazy_tensors import Run, mapped, splice
from dqc.checkpoint.lora import MergedTensor
from dqc.checkpoint.maker_names import Rows, maker_tensors
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, create_file, pieces_of
from dqc.io import progress
from dqc.layers.weight_pieces import WeightSource, quantize_pieces, require_finite
from dqc.loading.stream import Stream
from dqc.quant_methods.weight import Fields, empty_fields, field_blocks, fields_of, part_of


class ComfyFile:
    def __init__(self, stream: Stream, device: torch.device) -> None:
        self.stream, self.device = stream, device
        self.specs = {f"{name}.weight": layer.spec for name, layer in stream.to_quantize.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in stream.model.state_dict().items()}
        self.dtypes |= {f"{name}.weight": layer.compute_dtype for name, layer in stream.to_quantize.items()}
        self.tensors = maker_tensors(classes.build_on_meta(type(stream.model), classes.config_of(stream.model)))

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
        source = self._stacked(parts)
        if (spec := self.specs.get(parts[0].name)) is None:
            return {name: torch.empty(source.shape, dtype=source.dtype, device="meta")}
        rows, columns = source.shape
        pieces = layer_pieces(_layer_of(name), spec, (rows, columns), [empty_fields(spec, rows, columns, "meta")])
        return {piece.name: piece.values for piece in pieces}

    def _pieces(self, name: str, parts: Sequence[Rows]) -> Iterator[Piece]:
        source = self._stacked(parts)
        if spec := self.specs.get(parts[0].name):
            rows, columns = source.shape
            yield from layer_pieces(_layer_of(name), spec, (rows, columns), self._quantized_bands(parts))
            return
        for piece in pieces_of(name, source):
            require_finite(parts[0].name, piece.values)
            yield piece

    def _quantized_bands(self, parts: Sequence[Rows]) -> Iterator[Fields]:
        first = self.specs[parts[0].name]
        fitted = {part.name: own.fields() for part in parts if (own := self.stream.fitted.get(_layer_of(part.name)))}
        input_scales = [fields["input_scale"] for fields in fitted.values() if "input_scale" in fields]
        shared = {"input_scale": torch.stack(input_scales).amax(0)} if input_scales else {}
        # Parts that must share a scale are quantized as one matrix, even where calibration has quantized each.
        share_a_scale = first.weights.has_tensor_scale and not first.gptq
        for group in [parts] if share_a_scale else [[part] for part in parts]:
            source, (name, start, stop) = self._stacked(group), group[0]
            spec, (rows, columns) = self.specs[name], source.shape
            if name in fitted and not share_a_scale:
                blocks, span = field_blocks(spec), (range(start, stop), range(columns))
                yield {field: part_of(values, blocks[field], *span) for field, values in fitted[name].items()} | shared
            else:
                pieces = quantize_pieces(WeightSource(name, rows, columns, source.rows), spec.weights, self.device)
                yield from (fields_of(quantized) | shared for _, quantized in pieces)

    def _stacked(self, parts: Sequence[Rows]) -> ReadableTensor:
        runs = []
        for name, start, stop in parts:
            tensor = self._rounded(name)
            width = tensor.numel // tensor.shape[0]
            runs.append(Run(tensor, start * width, stop * width))
        return splice(runs, (sum(part.stop - part.start for part in parts), *tensor.shape[1:]))

    def _rounded(self, name: str) -> ReadableTensor:
        """To the model's dtype, as `Stream` does it, which quantizes a merged weight straight from FP32."""
        stored, dtype = self.stream.stored[name], self.dtypes[name]
        if name not in self.specs:
            return mapped(stored, lambda values: values.to(dtype), dtype, stored.shape)
        if isinstance(stored, MergedTensor):
            return stored
        return mapped(stored, lambda values: values.to(dtype).float(), torch.float32, stored.shape)


def _layer_of(weight: str) -> str:
    return weight.removesuffix(".weight")
