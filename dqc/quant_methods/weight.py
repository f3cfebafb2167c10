"""The tensors that a quantized layer stores, and the weight that they stand for:

    weight = unrotate(codes × weight_scale × weight_scale_2) × mul_scale + low_rank_up @ low_rank_down

So a layer multiplies its input by `mul_scale`, then rotates and quantizes it, with `input_scale` if that is static.
"""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import Tensor

from dqc.quant_methods.scheme import WHOLE, Quantized, Scheme, StaticScheme
from dqc.quant_methods.spec import QuantSpec

# Field -> tensor, in its true dtype. Each is a matrix.
Fields = dict[str, Tensor]
# Rows and columns. A byte of codes need not hold a whole number of columns.
Block = tuple[int, int | Fraction]
LOW_RANK_DTYPE = torch.bfloat16


def fields_of(quantized: Quantized) -> Fields:
    fields = {"weight_codes": quantized.codes, "weight_scale": quantized.scales}
    return fields if quantized.outer_scales is None else fields | {"weight_scale_2": quantized.outer_scales}


def empty_fields(spec: QuantSpec, rows: int, columns: int, device: torch.device | str) -> Fields:
    extras = {
        "mul_scale": (spec.smoothing, (1, columns), torch.float32),
        "low_rank_up": (spec.low_rank, (rows, spec.low_rank), LOW_RANK_DTYPE),
        "low_rank_down": (spec.low_rank, (spec.low_rank, columns), LOW_RANK_DTYPE),
        "input_scale": (spec.static_activations, (1, 1), torch.float32),
    }
    return fields_of(spec.weights.empty(rows, columns, device)) | {
        field: torch.empty(shape, dtype=dtype, device=device) for field, (has, shape, dtype) in extras.items() if has
    }


def field_blocks(spec: QuantSpec) -> dict[str, Block]:
    """How many of the weight's rows and columns one entry of each field stands for."""
    scheme = spec.weights
    return {
        "weight_codes": (1, Fraction(8, scheme.bits)),
        "weight_scale": (scheme.block_rows, scheme.block_columns),
        "weight_scale_2": scheme.outer_block or (WHOLE, WHOLE),
        "mul_scale": (WHOLE, 1),
        "low_rank_up": (1, WHOLE),
        "low_rank_down": (WHOLE, 1),
        "input_scale": (WHOLE, WHOLE),
    }


def part_of(values: Tensor, block: Block, rows: range, columns: range) -> Tensor:
    """The view of a field that covers these rows and columns of the weight. They must start where a block does."""

    def cut(span: range, size: int | Fraction) -> slice:
        return slice(None) if size == WHOLE else slice(span.start // size, -(-span.stop // size))

    return values[cut(rows, block[0]), cut(columns, block[1])]


def quantized_of(spec: QuantSpec, fields: Mapping[str, Tensor], columns: int) -> Quantized:
    outer_scales = fields.get("weight_scale_2")
    return Quantized(spec.weights, fields["weight_codes"], fields["weight_scale"], columns, outer_scales)


def input_scheme(spec: QuantSpec, fields: Mapping[str, Tensor], wide: bool = False) -> Scheme | None:
    if wide or not spec.static_activations:
        return spec.wide_activations if wide else spec.activations
    plain = spec.matmul().activations
    assert plain is not None
    blocks = plain.block_rows, plain.block_columns, plain.outer_block
    return StaticScheme(plain.element, plain.scale, *blocks, plain.rotation, fields["input_scale"])
