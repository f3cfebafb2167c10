"""Which rows and columns of each checkpoint weight a tensor-parallel rank holds."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Any

from dqc.errors import DqcError
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.weight import empty_fields, field_blocks

logger = logging.getLogger(__name__)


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
    logger.warning(
        "%s has groups of %d inputs that %d ranks cannot split evenly, so they exchange their inputs.",
        prefix,
        unit,
        ranks,
    )
    return range(rank * units // ranks * unit, min((rank + 1) * units // ranks * unit, width))
