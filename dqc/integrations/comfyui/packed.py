"""The weight of one of ComfyUI's linear layers, as one run of bytes that ComfyUI can pin and move in one copy.

Such a layer may fuse several of diffusers', each with a method of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.backends import BACKENDS, Problem, choose
from dqc.checkpoint.maker_names import Rows
from dqc.layers import QuantLinear, step_policy
from dqc.layers.folded import BASIS, FOLDED_WEIGHT, FoldedLinear, folded_output, unfold_weight
from dqc.layers.linear import choose_late
from dqc.layers.product import dense_weight, multiply
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.weight import field_blocks

# Of each field, in bytes. It is what CUDA's allocator gives, and what kernels may count on.
ALIGNMENT = 256


class Place(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Matrix:
    """What one matmul takes."""

    shape: tuple[int, int]
    places: dict[str, Place]
    # None: it is folded, or unquantized.
    spec: QuantSpec | None = None
    # The same, as the compiler takes it.
    spec_json: str = ""
    few_rows: bool = False
    pin: tuple[str, ...] = ()

    def fields(self, storage: Tensor) -> Fields:
        places = self.places.items()
        return {field: storage[at.start : at.stop].view(at.dtype).view(at.shape) for field, at in places}

    def multiply(self, storage: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        fields = self.fields(storage)
        if self.spec:
            wide = bool(self.spec.wide_steps) and step_policy.current.wide
            problem = self.shape[0], self.shape[1], x.dtype, x.device, self.few_rows
            if torch.compiler.is_compiling():
                backend = BACKENDS[choose_late(self.spec_json, wide, problem, self.pin)]
            else:
                backend = choose(Problem(self.spec.matmul(wide), *problem), self.pin)
            return multiply(backend, self.spec, fields, x, bias, wide)
        if BASIS in fields:
            return folded_output(x, fields[BASIS], fields[FOLDED_WEIGHT], bias)
        return F.linear(x, fields["weight"].to(x.dtype), bias)

    def dense(self, storage: Tensor) -> Tensor:
        fields = self.fields(storage)
        if self.spec:
            return dense_weight(self.spec, fields, self.shape[1], torch.float32)
        if BASIS in fields:
            return unfold_weight(fields[FOLDED_WEIGHT], fields[BASIS], torch.float32)
        return fields["weight"].float()


@dataclass(frozen=True)
class Packing:
    """How to read the bytes."""

    matrices: tuple[Matrix, ...]
    # The weight's rows, from the top: the number of a matrix, and which of its rows.
    spans: tuple[tuple[int, int, int], ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(stop - start for _, start, stop in self.spans), self.matrices[0].shape[1]

    @property
    def is_folded(self) -> bool:
        return any(BASIS in matrix.places for matrix in self.matrices)

    def basis(self, storage: Tensor) -> Tensor:
        return next(matrix.fields(storage)[BASIS] for matrix in self.matrices if BASIS in matrix.places)

    def multiply(self, storage: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        """[rows, in] -> [rows, out]."""
        if len(x) == 0:
            return x.new_empty(0, self.shape[0])
        if len(self.spans) == 1:
            return self.matrices[0].multiply(storage, x, bias)
        products = [matrix.multiply(storage, x, None) for matrix in self.matrices]
        result = torch.cat([products[number][:, start:stop] for number, start, stop in self.spans], 1)
        return result if bias is None else result.add_(bias)

    def dense(self, storage: Tensor) -> Tensor:
        """A new matrix, in FP32."""
        weights = [matrix.dense(storage) for matrix in self.matrices]
        return torch.cat([weights[number][start:stop] for number, start, stop in self.spans])


class PackedWeight(NamedTuple):
    packing: Packing
    storage: Tensor


def pack(parts: Sequence[Rows], layers: Mapping[str, nn.Linear]) -> PackedWeight:
    """`layers` has the layer of each part, under the name of its weight."""
    names = list(dict.fromkeys(part.name for part in parts))
    sources = [layers[name] for name in names]
    if _can_stack(sources):
        bands = [{field: t[start:stop] for field, t in _fields(layers[name]).items()} for name, start, stop in parts]
        stacked = {field: torch.cat([band[field] for band in bands]) for field in bands[0]}
        rows = sum(part.stop - part.start for part in parts)
        contents, spans = [(sources[0], rows, stacked)], [(0, 0, rows)]
    else:
        contents = [(layer, layer.out_features, _fields(layer)) for layer in sources]
        spans = [(names.index(name), start, stop) for name, start, stop in parts]

    matrices, size = [], 0
    for layer, rows, fields in contents:
        places = {}
        for field, values in fields.items():
            places[field] = Place(size, size + values.nbytes, values.dtype, tuple(values.shape))
            size += math.ceil(values.nbytes / ALIGNMENT) * ALIGNMENT
        shape = rows, layer.in_features
        if isinstance(layer, QuantLinear):
            matrices.append(Matrix(shape, places, layer.spec, layer.spec.to_json(), layer.few_rows, layer.pin))
        else:
            matrices.append(Matrix(shape, places))
    storage = torch.zeros(size, dtype=torch.uint8, device="cpu")
    for matrix, (_, _, fields) in zip(matrices, contents, strict=True):
        for field, place in matrix.fields(storage).items():
            place.copy_(fields[field])
    return PackedWeight(Packing(tuple(matrices), tuple(spans)), storage)


def _fields(layer: Any) -> Fields:
    if isinstance(layer, FoldedLinear):
        return layer.fields | {BASIS: layer.basis}  # A copy for each layer is small, and moves with it.
    return layer.fields if isinstance(layer, QuantLinear) else {"weight": layer.weight.detach()}


def _can_stack(layers: Sequence[Any]) -> bool:
    """One matmul serves them all if they share a spec, and no tensor that is not split by rows."""
    if not all(isinstance(layer, QuantLinear) and layer.spec == layers[0].spec for layer in layers):
        return False
    return all(field_blocks(layers[0].spec)[field][0] == 1 for field in layers[0].fields)
