"""Each tensor of a file beside the base's, as two matrices that are read a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.checkpoint.foreign.comfy_models import is_pruned_away
from dqc.checkpoint.foreign.model import ForeignModel, source_of
from dqc.checkpoint.foreign.tracing import Derived
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight
from dqc.checkpoint.layout import disk_name
from dqc.checkpoint.lazy_tensors import reshaped, runs_of
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor, some_names
from dqc.errors import DqcError
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.folded import BASIS, FOLDED_DTYPE, FOLDED_WEIGHT, folded_layers
from dqc.layers.weight_pieces import CPU_PIECE, WeightSource
from dqc.loading.load_plan import skeleton
from dqc.loading.pruned_h3 import time_curve
from dqc.loading.stream import Stream
from dqc.models.time_table import has_time_table
from dqc.plan import FOLDED
from dqc.tools.audit.expected import Format, format_of, plain_format

TABLE = "time_embedder.table"
# About this many of a time table's rows are checked.
TABLE_SAMPLES = 128
Reader = Callable[[int, int], Tensor]


class Rows(NamedTuple):
    """In FP32, without what calibration keeps beside the codes."""

    values: Tensor
    base: Tensor
    # What the format would add to `base`.
    noise: Tensor


@dataclass(frozen=True)
class Pair:
    name: str
    format: Format
    # What the file stands for.
    values: Reader
    base: WeightSource
    # Of a calibrated layer.
    mul_scale: Tensor | None = None
    low_rank: Reader | None = None
    # Of a layer that is kept only for some inputs: columns of those, on which both sides are compared.
    inputs: Tensor | None = None

    @property
    def band_rows(self) -> int:
        unit = self.format.block_rows
        return max(CPU_PIECE // (self.base.columns * unit), 1) * unit

    def rows(self, start: int, stop: int) -> tuple[Rows, Tensor]:
        """And the base's rows as they are. Multiply the `Rows` by `mul_scale` for errors of the weight itself."""
        values, base = self.values(start, stop).float(), self.base.read(start, stop).float()
        if self.inputs is not None:
            noise = self.format.noise(base)
            return Rows(values, base := base @ self.inputs, noise), base
        remainder = base
        if self.low_rank is not None:
            branch = self.low_rank(start, stop).nan_to_num_(0, 0, 0)
            values, remainder = values - branch, remainder - branch
        if self.mul_scale is not None:
            values, remainder = values / self.mul_scale, remainder / self.mul_scale
        return Rows(values, remainder, self.format.noise(remainder)), base


def pairs_of(file: StoredModel, base: Stream) -> list[Pair]:
    """Every tensor of the base is in one, or the two are refused as different models."""
    stream = Stream.match(skeleton(file, file.dtype), file)
    tensors, originals, pairs = dict(stream.stored), dict(base.stored), []

    def take_original(name: str, shape: tuple[int, ...]) -> WeightSource:
        original = originals.pop(name, None)
        if original is None or original.shape != shape:
            found = "none" if original is None else list(original.shape)
            raise _other_model(file, f"its {name} is {list(shape)}, and the base's is {found}")
        return _as_matrix(name, original)

    for name, layer in quant_layers(stream.model).items():
        weight = _take_weight(name, layer, tensors)
        original = layer.as_matrix(take_original(layer.weight_name(name), layer.weight_shape))
        if isinstance(file, ForeignModel):
            weight = file.unpacked.get(f"{name}.weight", weight)
        pairs.append(_quantized_pair(name, weight, original, isinstance(file, ForeignModel)))
    if folded := folded_layers(stream.model):
        basis = tensors.pop(BASIS).whole().float()
        for name, module in folded.items():
            original = take_original(module.weight_name(name), module.weight_shape)
            pairs.append(_folded_pair(name, tensors.pop(f"{name}.{FOLDED_WEIGHT}"), original, basis))
    if has_time_table(stream.model) and not has_time_table(base.model):
        pairs += _pruned_pairs(tensors, originals, base)
    for name, tensor in tensors.items():
        if tensor.numel:
            pairs.append(_other_pair(_layer_of(name), tensor, take_original(name, tensor.shape)))
    if lacking := [name for name, tensor in originals.items() if tensor.numel]:
        raise _other_model(file, f"it lacks {some_names(lacking)}")
    return pairs


def _other_model(file: StoredModel, problem: str) -> DqcError:
    return DqcError(f"{file.origin} is not a version of that base: {problem}. Name its own original with --against.")


def _as_matrix(name: str, tensor: ReadableTensor, rows: int | None = None) -> WeightSource:
    """A vector is one row, and a complex number two columns."""
    rows = rows or (tensor.shape[0] if len(tensor.shape) > 1 else 1)
    matrix = reshaped(tensor, (rows, tensor.numel // rows))
    if tensor.dtype.is_complex:
        return WeightSource(name, rows, 2 * matrix.shape[1], lambda *span: matrix.rows(*span).view(torch.float32))
    return WeightSource(name, rows, matrix.shape[1], matrix.rows)


def _take_weight(name: str, layer: QuantLayer, tensors: dict[str, ReadableTensor]) -> QuantizedWeight:
    fields = {
        field: reshaped(tensors.pop(f"{name}.{disk_name(field, layer.spec)}"), blank.shape)
        for field, blank in layer.fields.items()
    }
    codes = fields["weight_codes"]
    return QuantizedWeight(codes.path, torch.float32, (codes.shape[0], layer.columns), layer.spec, fields)


def _quantized_pair(name: str, weight: QuantizedWeight, base: WeightSource, is_foreign: bool) -> Pair:
    fields = weight.fields
    pair = Pair(name, format_of(weight, is_foreign, base.taps), weight.rows, base)
    if weight.spec.smoothing:
        # The file's values hold the scale as it is. If that is 0 or NaN, they show it.
        scale = fields["mul_scale"].whole()
        pair = replace(pair, mul_scale=scale.where(scale.isfinite() & (scale != 0), 1))
    if weight.spec.low_rank:
        up, down = fields["low_rank_up"], fields["low_rank_down"]
        pair = replace(pair, low_rank=lambda start, stop: up.rows(start, stop).float() @ down.whole().float())
    return pair


def _other_pair(name: str, tensor: ReadableTensor, base: WeightSource) -> Pair:
    """Unquantized, or in a format that dqc dequantizes as it reads."""
    source = source_of(tensor)
    runs = runs_of(tensor, 0, tensor.numel)
    if isinstance(source, QuantizedWeight) and source.columns == base.columns and (weight := source.select(runs)):
        return _quantized_pair(name, weight, base, is_foreign=True)
    padding = _padding(source if isinstance(source, Dequantized) else tensor)
    held = replace(base, rows=base.rows - padding // base.columns)
    while isinstance(source, Derived):
        source = source_of(source.origin)
    return Pair(name, format_of(source), _as_matrix(name, tensor).read, held)


def _padding(tensor: ReadableTensor) -> int:
    """The zeros that dqc puts in place of an embedding's unused rows, which llama.cpp cuts off."""
    *stored, last = runs_of(tensor.values if isinstance(tensor, Dequantized) else tensor, 0, tensor.numel)
    return last.stop - last.start if stored and isinstance(last.base, HeldTensor) else 0


def _folded_pair(name: str, folded: ReadableTensor, base: WeightSource, basis: Tensor) -> Pair:
    def noise(rows: Tensor) -> Tensor:
        """From the model's dtype, which is BF16 at worst, and then from FP16."""
        return (rows.bfloat16().float() @ basis).to(FOLDED_DTYPE).float() - rows @ basis

    return Pair(name, Format(FOLDED, noise, is_quantized=False), folded.rows, base, inputs=basis)


def _pruned_pairs(
    tensors: dict[str, ReadableTensor], originals: dict[str, ReadableTensor], base: Stream
) -> Iterator[Pair]:
    """A pruned MiniMax-H3's modulations are compared by their outputs. It takes what it uses out of both mappings."""
    table = tensors.pop(TABLE).whole().float()
    places = torch.arange(0, len(table), max(len(table) // TABLE_SAMPLES, 1))
    coordinates, curve = table[places], time_curve(base, places / (len(table) - 1))
    # The part of the curve that so few coordinates cannot reach.
    span = torch.linalg.qr(coordinates.nan_to_num(0, 0, 0)).Q
    unreached = span @ (span.T @ curve) - curve
    for name in [name for name in originals if name.startswith("time_embedder.")]:
        del originals[name]
    for name in [name for name in tensors if name.endswith(".weight") and is_pruned_away(base.model, _layer_of(name))]:
        weight, original = tensors.pop(name), _as_matrix(name, originals.pop(name))

        def outputs(start: int, stop: int, weight: ReadableTensor = weight) -> Tensor:
            return weight.rows(start, stop)[:, : table.shape[1]].float() @ coordinates.T

        pruned = replace(plain_format(weight.dtype), label="pruned", noise=lambda rows: rows @ unreached.T)
        yield Pair(_layer_of(name), pruned, outputs, original, inputs=curve.T)


def _layer_of(name: str) -> str:
    return name.removesuffix(".weight")
