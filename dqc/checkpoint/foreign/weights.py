"""Another tool's quantized weight as one tensor, which reads as the FP32 values that it stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.checkpoint.foreign.roundings import Rounding
from dqc.checkpoint.layout import disk_fields, disk_name
from dqc.checkpoint.lazy_tensors import Run, cropped, reshaped, splice
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.layers.product import dense_weight
from dqc.quant_methods import WHOLE, QuantSpec
from dqc.quant_methods.weight import empty_fields, field_blocks

Tensors = dict[str, ReadableTensor]


@dataclass(frozen=True, eq=False)
class Dequantized(ReadableTensor):
    """In a format that dqc has no layer for."""

    # The format's name, for people.
    label: str
    values: ReadableTensor
    # None: that of `values`, which is a `QuantizedWeight`.
    rounding: Rounding | None
    # The program that the file is for quantizes this layer's activations.
    host_rounds_inputs: bool = False

    @classmethod
    def of(
        cls, label: str, values: ReadableTensor, rounding: Rounding | None, host_rounds_inputs: bool = False
    ) -> Dequantized:
        return cls(values.path, torch.float32, values.shape, label, values, rounding, host_rounds_inputs)

    def read(self, start: int, stop: int) -> Tensor:
        return self.values.read(start, stop).float()


@dataclass(frozen=True, eq=False)
class QuantizedWeight(ReadableTensor):
    """In a format that dqc runs, so a layer can take its codes as they are."""

    spec: QuantSpec
    # As in `quant_methods/weight.py`.
    fields: Mapping[str, ReadableTensor]
    # The name of the narrower format that the file packs these codes in, if any.
    unpacked_from: str | None = None
    # That narrower format's.
    rounding: Rounding | None = None

    @property
    def label(self) -> str:
        return self.unpacked_from or self.spec.method

    @property
    def columns(self) -> int:
        return self.numel // self.shape[0]

    def read(self, start: int, stop: int) -> Tensor:
        unit = max(self.spec.weights.block_rows, 1) * self.columns
        first, end = start - start % unit, min(stop + -stop % unit, self.numel)
        part = self.select([Run(self, first, end)])
        assert part is not None
        fields = {field: tensor.whole() for field, tensor in part.fields.items()}
        return dense_weight(self.spec, fields, self.columns, torch.float32).reshape(-1)[start - first : stop - first]

    def select(self, runs: Sequence[Run]) -> QuantizedWeight | None:
        """The weight that these runs make, or None if they cut through a row or a block, or leave this weight."""
        unit = max(self.spec.weights.block_rows, 1) * self.columns
        cuts = [edge for run in runs for edge in (run.start, run.stop)]
        if any(run.base is not self for run in runs) or cuts[-1] % self.columns or any(cut % unit for cut in cuts[:-1]):
            return None
        rows = [(run.start // self.columns, run.stop // self.columns) for run in runs]
        fields = dict(self.fields)
        for field, tensor in self.fields.items():
            if (height := field_blocks(self.spec)[field][0]) != WHOLE:
                width = tensor.shape[1]
                parts = [Run(tensor, first // height * width, -(-end // height) * width) for first, end in rows]
                fields[field] = splice(parts, (sum(part.stop - part.start for part in parts) // width, width))
        return replace(self, shape=(sum(end - first for first, end in rows), self.columns), fields=fields)

    def without_padding(self, rows: int, columns: int) -> QuantizedWeight:
        """NVFP4 and MXFP8 weights may be padded, in height and in width, to a multiple of their block's width.

        ModelOpt pads a row to that many bytes, which in FP4 is twice as many values.
        """
        block = self.spec.weights.block_columns or 1
        units = (1, block, block * 8 // self.spec.weights.bits)
        is_padded = self.shape[0] in (rows, rows + -rows % block) and any(
            self.columns == columns + -columns % unit for unit in units
        )
        if rows * columns == self.numel or not is_padded:
            return self
        blanks = empty_fields(self.spec, rows, columns, "meta")
        fields = {field: cropped(self.fields[field], *blank.shape) for field, blank in blanks.items()}
        return replace(self, shape=(rows, columns), fields=fields)

    def on_disk(self, layer: str) -> Tensors:
        """As a dqc checkpoint would hold it."""
        blanks = disk_fields(layer, self.spec, empty_fields(self.spec, self.shape[0], self.columns, "meta"))
        names = {f"{layer}.{disk_name(field, self.spec)}": tensor for field, tensor in self.fields.items()}
        return {name: reshaped(tensor, blanks[name].shape) for name, tensor in names.items()}
