"""dqc's layers inside vLLM's: each rank's share of a weight, filled as the server's loader hands over each tensor."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from dqc.checkpoint.layout import disk_name
from dqc.errors import DqcError
from dqc.layers import QuantLinear
from dqc.layers.weight_pieces import WeightSource, quantize_weight, require_finite
from dqc.models import structure
from dqc.quant_methods import Fields, QuantSpec
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.weight import empty_fields, field_blocks, fields_of, part_of

logger = logging.getLogger(__name__)

ShardId = str | int | tuple[int, ...] | None
# Omni's Wan insists that Q, K and V share one `mul_scale`. dqc's need not, so they also come under this name.
SMOOTHING_ALIAS = "smoothing_scale"


@dataclass(eq=False)
class DqcLinearMethod(LinearMethodBase):
    """The layer gets quantized storage at once, and an empty parameter for each name that a checkpoint uses.

    Those only catch the loader's calls. Each tensor is quantized or copied as it arrives, and then dropped.
    """

    prefix: str
    # Each way that a checkpoint may spell each part's name.
    checkpoint_names: list[str]
    specs: list[QuantSpec]
    is_stored: bool
    pin: tuple[str, ...]

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **unused: Any,
    ) -> None:
        self.parts = parts_of(layer, self.prefix, self.specs, input_size_per_partition, self.is_stored)
        self.columns, self.gathers = self.parts[0].columns, self.parts[0].gathers
        # One matmul serves all parts, unless each has tensors of its own.
        self.is_joined = len(set(self.specs)) == 1 and all(part.has_rows_only for part in self.parts)
        sizes = [sum(output_partition_sizes)] if self.is_joined else output_partition_sizes
        layer.dqc = nn.ModuleList(
            self._linear(part.spec, size, params_dtype) for part, size in zip(self.parts, sizes, strict=False)
        )
        for parameter in layer.dqc.parameters():
            parameter.is_checkpoint_optional = True  # type: ignore[attr-defined]
        self.missing = {(number, field) for number, part in enumerate(self.parts) for field in self._fields(part)}
        for field in dict.fromkeys(field for _, field in sorted(self.missing)):
            names = ("mul_scale", SMOOTHING_ALIAS) if field == "mul_scale" else (disk_name(field, self.specs[0]),)
            for name in names:
                catcher: Any = nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
                catcher.weight_loader = partial(self._load, layer, field)
                catcher.is_checkpoint_optional = len(names) > 1
                layer.register_parameter(name, catcher)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.missing:
            number, field = min(self.missing)
            name = disk_name(field, self.specs[number])
            raise DqcError(f"The checkpoint has no {name} for part {number + 1} of {self.prefix}. Copy it again.")
        for linear in layer.dqc:
            linear.prepare(linear.weight_codes.device, linear.compute_dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.gathers:
            x = tensor_model_parallel_all_gather(x)[..., self.columns.start : self.columns.stop]
        if len(layer.dqc) == 1:
            return layer.dqc[0].with_bias(x, bias)
        biases = [None] * len(layer.dqc) if bias is None else bias.split([own.out_features for own in layer.dqc])
        return torch.cat([linear.with_bias(x, own) for linear, own in zip(layer.dqc, biases, strict=True)], dim=-1)

    def _linear(self, spec: QuantSpec, rows: int, dtype: torch.dtype) -> QuantLinear:
        dense = nn.Linear(len(self.columns), rows, bias=False, device="meta", dtype=dtype)
        linear = QuantLinear(dense, spec, empty_fields(spec, rows, len(self.columns), torch.get_default_device()))
        linear.pin, linear.few_rows = self.pin, structure.is_modulation(self.prefix)
        return linear

    def _fields(self, part: Part) -> list[str]:
        return list(empty_fields(part.spec, 1, 1, "meta")) if self.is_stored else ["weight_codes"]

    def _load(self, layer: Any, field: str, catcher: Tensor, loaded: Tensor, shard_id: ShardId = None) -> None:
        """`loaded` is whole, not yet split among the ranks. It may hold several parts, one below another."""
        if shard_id is None or isinstance(shard_id, tuple):
            numbers = list(shard_id or range(len(self.parts)))
        else:
            numbers = ["qkv".index(shard_id) if isinstance(shard_id, str) else shard_id]
        height, top = sum(self.parts[number].height for number in numbers), 0
        for number in numbers:
            part, linear = self.parts[number], layer.dqc[0 if self.is_joined else number]
            rows = range(top + part.rows.start, top + part.rows.stop)
            if self.is_stored:
                fields = {field: self._stored(part, field, loaded, height, rows)}
            else:
                fields = self._quantized(part, loaded, height, rows, linear)
            first = sum(len(earlier.rows) for earlier in self.parts[:number]) * self.is_joined
            for own, values in fields.items():
                place = range(first, first + len(rows)), range(len(self.columns))
                part_of(linear.fields[own], field_blocks(part.spec)[own], *place).copy_(values)
            self.missing.discard((number, field))
            top += part.height

    def _stored(self, part: Part, field: str, loaded: Tensor, height: int, rows: range) -> Tensor:
        whole, block = empty_fields(part.spec, height, part.width, "meta").get(field), field_blocks(part.spec)[field]
        name = f"{self.prefix}.{disk_name(field, part.spec)}"
        if whole is None or whole.dtype != loaded.dtype or whole.squeeze().shape != loaded.squeeze().shape:
            raise DqcError(
                f"{name} is {loaded.dtype} {list(loaded.shape)}, which its config does not explain. "
                "Copy the checkpoint again."
            )
        if block[0] > 1 and rows.start % block[0]:
            raise DqcError(
                f"{name} has blocks of {block[0]} rows, which this split would cut. "
                "Use fewer ranks, or another granularity."
            )
        if loaded.itemsize > 1:
            require_finite(name, loaded)
        return part_of(loaded.reshape(whole.shape), block, rows, self.columns)

    def _quantized(self, part: Part, loaded: Tensor, height: int, rows: range, linear: QuantLinear) -> Fields:
        if loaded.shape != (height, part.width) or loaded.itemsize == 1:
            raise DqcError(
                f"{self.prefix}.weight is {loaded.dtype} {list(loaded.shape)}, not unquantized {[height, part.width]}. "
                "For a checkpoint that is quantized already, name no quantization."
            )
        shard = part_of(loaded, (1, 1), rows, self.columns).to(linear.compute_dtype)
        source = WeightSource.of(f"{self.prefix}.weight", shard)
        return fields_of(quantize_weight(source, part.spec.weights, linear.weight_codes.device))


class PlainLinearMethod(UnquantizedLinearMethod):
    """vLLM's own, except that it refuses codes, which it would cast to floats without a word."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Callable[..., None], **others: Any) -> None:
        def load(parameter: Tensor, loaded: Tensor, *shard_id: ShardId, **keys: Any) -> None:
            if loaded.itemsize == 1:
                raise DqcError(
                    f"{self.prefix} is quantized in the checkpoint, under a name that dqc cannot match to it. "
                    "Quantize the model again, ignoring that layer."
                )
            weight_loader(parameter, loaded, *shard_id, **keys)

        super().create_weights(layer, *sizes, weight_loader=load, **others)


@dataclass(frozen=True)
class Part:
    """One of the weights that a layer fuses: its whole size, and this rank's share."""

    spec: QuantSpec
    height: int
    width: int
    rows: range
    columns: range
    # Whether `columns` differ from the inputs that this rank is given, so that it needs the other ranks' too.
    gathers: bool

    @property
    def has_rows_only(self) -> bool:
        """Whether each row of the weight has its own row in every field, so that parts can be stacked."""
        return all(field_blocks(self.spec)[field][0] == 1 for field in empty_fields(self.spec, 1, 1, "meta"))


def parts_of(layer: Any, prefix: str, specs: list[QuantSpec], own_width: int, is_stored: bool) -> list[Part]:
    width, rank = layer.input_size, layer.tp_rank
    columns = range(width) if own_width == width else range(rank * own_width, (rank + 1) * own_width)
    gathers = False
    if is_stored:  # An unquantized weight's share is quantized by itself, so any split suits it.
        group = group_for(specs[0].weights.rotation, width)
        specs = [spec.rotated(group) for spec in specs]
        unit = math.lcm(group or 1, *(_column_unit(spec) for spec in specs))
        if gathers := own_width != width and own_width % unit != 0:
            columns = _whole_units(prefix, width, unit, rank, width // own_width)

    is_split = sum(layer.output_partition_sizes) != layer.output_size
    parts = []
    for number, (spec, size) in enumerate(zip(specs, layer.output_partition_sizes, strict=True)):
        # With fewer key and value heads than ranks, several ranks hold the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if number else 1
        shares, share = (layer.tp_size // copies, rank // copies) if is_split else (1, 0)
        parts.append(Part(spec, size * shares, width, range(share * size, (share + 1) * size), columns, gathers))
    return parts


def _column_unit(spec: QuantSpec) -> int:
    """Neither a scale's block nor a trellis code's ring can be cut."""
    return math.lcm(spec.weights.column_unit, *(size.numerator for _, size in field_blocks(spec).values() if size))


def _whole_units(prefix: str, width: int, unit: int, rank: int, ranks: int) -> range:
    """An even split would cut through blocks, rings or rotation groups, so each rank takes a whole number of them."""
    units = -(-width // unit)
    if units < ranks:
        raise DqcError(
            f"{prefix} is quantized in {units} groups of {unit} inputs, too few for {ranks} ranks. Use fewer ranks, "
            "or quantize again with a smaller `rotation`, or let the server quantize the original."
        )
    message = "%s has groups of %d inputs that %d ranks cannot split evenly, so they exchange their inputs."
    logger.warning(message, prefix, unit, ranks)
    return range(rank * units // ranks * unit, min((rank + 1) * units // ranks * unit, width))
