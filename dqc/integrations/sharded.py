"""A server's linear layer, which may fuse several weights and be split among ranks: this rank's share, quantized.

vLLM's and SGLang's layers have one ancestor, so they describe their splits with the same attributes.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint.layout import disk_name
from dqc.errors import DqcError
from dqc.layers import QuantLinear
from dqc.layers.weight_pieces import WeightSource, quantize_weight, require_finite
from dqc.quant_methods import WHOLE, Fields, QuantSpec
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.weight import Block, empty_fields, field_blocks, fields_of, part_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """One of the weights that a layer fuses: its whole height, and this rank's rows."""

    spec: QuantSpec
    height: int
    rows: range

    @property
    def has_rows_only(self) -> bool:
        """Whether each row of the weight has its own row in every field, so that parts can be stacked."""
        return all(field_blocks(self.spec)[field][0] == 1 for field in empty_fields(self.spec, 1, 1, "meta"))


@dataclass(frozen=True)
class Columns:
    """The columns of the weight that this rank holds."""

    # The whole input's, in the pieces that are each split among the ranks. Most inputs are one piece.
    segments: tuple[int, ...]
    ranks: int
    spans: tuple[range, ...]
    # Whether `spans` differ from the inputs that this rank is given, so that it needs the other ranks' too.
    gathers: bool = False

    @classmethod
    def of(cls, name: str, layer: Any, local_width: int, unit: int) -> Columns:
        """No span cuts through a `unit` of columns."""
        width, ranks = layer.input_size, layer.input_size // local_width
        if ranks == 1:
            return cls((width,), 1, (range(width),))
        segments, rank = tuple(getattr(layer, "input_sizes", None) or (width,)), layer.tp_rank
        shares = [segment // ranks for segment in segments]
        if any(share % unit for share in shares):
            return cls(segments, ranks, (_whole_units(name, width, unit, rank, ranks),), gathers=True)
        starts = zip(accumulate(segments, initial=0), shares, strict=False)
        spans = (range(start + rank * share, start + (rank + 1) * share) for start, share in starts)
        return cls(segments, ranks, tuple(spans))

    @property
    def width(self) -> int:
        return sum(self.segments)

    @property
    def count(self) -> int:
        return sum(map(len, self.spans))

    def cut(self, values: Tensor, block: Block, rows: range) -> Tensor:
        """This rank's share of some rows of a field."""
        pieces = [part_of(values, block, rows, span) for span in self.spans]
        return pieces[0] if len(pieces) == 1 or block[1] == WHOLE else torch.cat(pieces, dim=1)

    def from_gathered(self, x: Tensor) -> Tensor:
        """`x` has the ranks' inputs side by side."""
        if len(self.segments) > 1:
            shares = x.unflatten(-1, (self.ranks, -1)).split([segment // self.ranks for segment in self.segments], -1)
            x = torch.cat([share.flatten(-2) for share in shares], dim=-1)
        return x[..., self.spans[0].start : self.spans[0].stop]


class ShardedLinear(nn.ModuleList):
    """The `QuantLinear`s that stand for one layer. They get their storage at once, and `load` fills it."""

    def __init__(
        self,
        name: str,
        layer: Any,
        specs: Sequence[QuantSpec],
        local_heights: Sequence[int],
        local_width: int,
        is_stored: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Each part has a spec and a height. With `is_stored`, `load` is given codes, and otherwise plain weights."""
        super().__init__()
        unit = 1  # An unquantized weight's share is quantized by itself, so any split suits it.
        if is_stored:
            group = group_for(specs[0].weights.rotation, layer.input_size)
            specs = [spec.rotated(group) for spec in specs]
            unit = math.lcm(group or 1, *map(_column_unit, specs))
        self.name, self.is_stored = name, is_stored
        self.columns = Columns.of(name, layer, local_width, unit)
        self.parts = _parts_of(layer, specs, local_heights)
        # One matmul serves all parts, unless each has tensors of its own.
        self.is_joined = len(set(specs)) == 1 and all(part.has_rows_only for part in self.parts)
        for part, rows in zip(self.parts, [sum(local_heights)] if self.is_joined else local_heights, strict=False):
            dense = nn.Linear(self.columns.count, rows, bias=False, device="meta", dtype=dtype)
            self.append(QuantLinear(dense, part.spec, empty_fields(part.spec, rows, self.columns.count, device)))

    def fields_to_load(self, number: int) -> list[str]:
        """For the part with this number. A plain weight is loaded as `weight_codes`."""
        return list(empty_fields(self.parts[number].spec, 1, 1, "meta")) if self.is_stored else ["weight_codes"]

    def load(self, field: str, loaded: Tensor, numbers: Sequence[int], device: torch.device | None = None) -> None:
        """`loaded` holds the parts with these numbers, one below another, and is not yet split among the ranks.

        A plain weight is quantized on `device`, or else where it is kept.
        """
        height, top = sum(self.parts[number].height for number in numbers), 0
        for number in numbers:
            part, linear = self.parts[number], self[0 if self.is_joined else number]
            assert isinstance(linear, QuantLinear)
            rows = range(top + part.rows.start, top + part.rows.stop)
            if self.is_stored:
                fields = {field: self._stored(part, field, loaded, height, rows)}
            else:
                fields = self._quantized(part, loaded, height, rows, linear, device or linear.weight_codes.device)
            first = sum(len(earlier.rows) for earlier in self.parts[:number]) if self.is_joined else 0
            place = range(first, first + len(rows)), range(self.columns.count)
            for name, values in fields.items():
                part_of(linear.fields[name], field_blocks(part.spec)[name], *place).copy_(values)
            top += part.height

    def multiply(self, x: Tensor, bias: Tensor | None, all_gather: Callable[[Tensor], Tensor]) -> Tensor:
        """`all_gather` puts the ranks' tensors side by side in the last dimension."""
        if self.columns.gathers:
            x = self.columns.from_gathered(all_gather(x))
        linears: list[Any] = list(self)
        if len(linears) == 1:
            return linears[0].with_bias(x, bias)
        biases = [None] * len(linears) if bias is None else bias.split([linear.out_features for linear in linears])
        return torch.cat([linear.with_bias(x, share) for linear, share in zip(linears, biases, strict=True)], dim=-1)

    def _stored(self, part: Part, field: str, loaded: Tensor, height: int, rows: range) -> Tensor:
        whole = empty_fields(part.spec, height, self.columns.width, "meta").get(field)
        name, block = f"{self.name}.{disk_name(field, part.spec)}", field_blocks(part.spec)[field]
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
        return self.columns.cut(loaded.reshape(whole.shape), block, rows)

    def _quantized(
        self, part: Part, loaded: Tensor, height: int, rows: range, linear: QuantLinear, device: torch.device
    ) -> Fields:
        shape = [height, self.columns.width]
        if list(loaded.shape) != shape or loaded.itemsize == 1:
            raise DqcError(
                f"{self.name}.weight is {loaded.dtype} {list(loaded.shape)}, not unquantized {shape}. "
                "For a checkpoint that is quantized already, name no quantization."
            )
        share = self.columns.cut(loaded, (1, 1), rows).to(linear.compute_dtype)
        return fields_of(quantize_weight(WeightSource.of(f"{self.name}.weight", share), part.spec.weights, device))


def _parts_of(layer: Any, specs: Sequence[QuantSpec], local_heights: Sequence[int]) -> list[Part]:
    is_split = sum(local_heights) != layer.output_size
    parts = []
    for number, (spec, size) in enumerate(zip(specs, local_heights, strict=True)):
        # With fewer key and value heads than ranks, several ranks hold the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if number else 1
        shares, share = (layer.tp_size // copies, layer.tp_rank // copies) if is_split else (1, 0)
        parts.append(Part(spec, size * shares, range(share * size, (share + 1) * size)))
    return parts


def _column_unit(spec: QuantSpec) -> int:
    """Neither a scale's block nor a trellis code's ring can be cut."""
    return math.lcm(spec.weights.column_unit, *(size.numerator for _, size in field_blocks(spec).values() if size))


def _whole_units(name: str, width: int, unit: int, rank: int, ranks: int) -> range:
    """An even split would cut through blocks, rings or rotation groups, so each rank takes a whole number of them."""
    units = -(-width // unit)
    if units < ranks:
        raise DqcError(
            f"{name} is quantized in {units} groups of {unit} inputs, too few for {ranks} ranks. Use fewer ranks, "
            "or quantize again with a smaller `rotation`, or let the server quantize the original."
        )
    message = "%s has groups of %d inputs that %d ranks cannot split evenly, so they exchange their inputs."
    logger.warning(message, name, unit, ranks)
    return range(rank * units // ranks * unit, min((rank + 1) * units // ranks * unit, width))
