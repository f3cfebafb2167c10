"""Quantize activations in one pass over memory. The twins are `Scheme.quantize` and `Scheme.fake_quantize`.

Only a scale that follows the whole tensor takes a pass more, which reads the tensor and writes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from dqc.kernels.gpu import launch, quantize_kernels
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Quantized, Scheme
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.scales import fp32_scale_range
from dqc.quant_methods.scheme import ELEMENTS, SCALES, StaticScheme

# A row that shares a scale must fit a program's registers.
WIDEST_ROW = 32768
# Sixteen values a thread let two passes of the rotation run without a shuffle. Five pieces are 80 registers.
VALUES_PER_THREAD, MOST_PIECES = 16, 5
# With more, a multiprocessor would hold one wide row at a time, and idle while it loads.
MOST_REGISTERS = 128
NARROWEST_PIECE = 32 * VALUES_PER_THREAD
# Where no scale needs more, a program takes this many columns.
USUAL_SPAN = 1024
_ELEMENTS = ("int8", "e4m3", "e2m1")


def covers(scheme: Scheme, columns: int) -> bool:
    width, outer = scheme.block_columns, scheme.outer_block
    if scheme.element not in _ELEMENTS or columns > WIDEST_ROW:
        return False
    if width == WHOLE:
        return scheme.scale == "fp32" and scheme.block_rows in (1, WHOLE)
    if scheme.block_rows != 1 or width & (width - 1) or not 2 <= width <= NARROWEST_PIECE:
        return False
    if outer is None:
        return scheme.scale == "fp32" or (scheme.scale in ("e8m0_up", "e8m0_floor") and scheme.element != "int8")
    is_span = outer in ((WHOLE, WHOLE), (1, WHOLE), (1, NARROWEST_PIECE))
    return is_span and scheme.element == "e2m1" and scheme.scale in ("e4m3", "e8m0_up", "e8m0_floor")


def quantize(x: Tensor, scheme: Scheme) -> Quantized:
    codes, scales, *outer_scales = triton_quantize(x, *_flatten(scheme))
    if isinstance(scheme, StaticScheme) and scheme.element == "int8":
        scheme = Scheme("int8", "fp32", 1, WHOLE, rotation=scheme.rotation)  # See `_stored_scheme`.
    return Quantized(scheme, codes, scales, x.shape[1], *outer_scales)


def fake_quantize(x: Tensor, scheme: Scheme) -> Tensor:
    """In `x`'s dtype."""
    return triton_fake_quantize(x, *_flatten(scheme))


def _flatten(scheme: Scheme) -> tuple[Any, ...]:
    """An operator takes no dataclass."""
    tensor_scale = scheme.tensor_scale if isinstance(scheme, StaticScheme) else None
    blocks = scheme.block_rows, scheme.outer_block
    return scheme.element, scheme.scale, scheme.block_columns, scheme.rotation, *blocks, tensor_scale


def _empty(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Any = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    scheme = _stored_scheme(element, scale, block_columns, block_rows, outer_block, tensor_scale is not None)
    blank = scheme.empty(x.shape[0], x.shape[1], x.device)
    return [blank.codes, blank.scales, *([] if blank.outer_scales is None else [blank.outer_scales])]


@operator(_empty)
def triton_quantize(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """The codes, the scales, and the outer scales if there are any."""
    (rows, columns), device = x.shape, x.device
    blocks = block_columns, block_rows, outer_block and tuple(outer_block)
    plan = _plan(element, scale, *blocks, tensor_scale is not None, rotation, columns, launch.card_of(device))
    results = [torch.empty(height or rows, width, dtype=dtype, device=device) for height, width, dtype in plan.results]
    outer_scales = results[-1] if outer_block or not block_columns else None
    plan.run(x, results[0], outer_scales, results[1] if block_columns else None, tensor_scale)
    return results


@operator(lambda x, *scheme: x.new_empty(x.shape))
def triton_fake_quantize(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    blocks, values = (block_columns, block_rows, outer_block and tuple(outer_block)), x.new_empty(x.shape)
    plan = _plan(element, scale, *blocks, tensor_scale is not None, rotation, x.shape[1], launch.card_of(x.device))
    plan.run(x, values, None, None, tensor_scale)
    return values


@operator(lambda x, rotation: x.new_empty(x.shape))
def triton_rotate(x: Tensor, rotation: int) -> Tensor:
    """The twin is `rotation.rotate`, narrowed to `x`'s dtype. Weight-only layers rotate without quantizing."""
    x, out = x.contiguous(), torch.empty_like(x, memory_format=torch.contiguous_format)
    rows, columns = x.shape
    spans, pieces = _pieces(columns, USUAL_SPAN, rotation)
    launch.launch(quantize_kernels.rotate, (rows, spans), x, out, columns, columns, **pieces)
    return out


@dataclass(frozen=True, eq=False)
class _Plan:
    """All that a scheme and a width decide, worked out once."""

    # Height (0 for as many rows as the input has), width and dtype.
    results: tuple[tuple[int, int, torch.dtype], ...]
    spans: int
    pieces: dict[str, int]
    constants: dict[str, Any]

    def run(
        self, x: Tensor, out: Tensor, outer_scales: Tensor | None, block_scales: Tensor | None, given: Tensor | None
    ) -> None:
        x = x if x.stride(1) == 1 else x.contiguous()
        (rows, columns), row_stride = x.shape, x.stride(0)
        if self.constants["OUTER"] == "measured":
            given = x.new_zeros(1, dtype=torch.int32)
            launch.launch(quantize_kernels.measure, (rows, self.spans), x, given, columns, row_stride, **self.pieces)
        sizes = columns, row_stride, self.results[0][1], self.results[1][1]
        launch.run((self, rows), self._bind, x, out, outer_scales, block_scales, given, *sizes)

    def _bind(self, *arguments: Any) -> launch.Call:
        grid = len(arguments[0]), self.spans
        return launch.bind(quantize_kernels._quantize, grid, arguments, self.pieces | self.constants)


@cache
def _plan(
    element: str, scale: str, block_columns: int, block_rows: int, outer_block: tuple[int, int] | None,
    is_static: bool, rotation: int, columns: int, card: launch.Card,
) -> _Plan:  # fmt: skip
    scheme = _stored_scheme(element, scale, block_columns, block_rows, outer_block, is_static)
    outer = outer_block or (None if block_columns else (scheme.block_rows, WHOLE))
    source = "none" if outer is None else "static" if is_static else "span" if outer[0] == 1 else "measured"
    spans, pieces = _pieces(columns, (outer[1] or columns) if outer else USUAL_SPAN, rotation)
    top = ELEMENTS[element].largest * SCALES[scale].top
    constants = {"BLOCK": block_columns, "ELEMENT": element, "SCALE": scale, "OUTER": source, "TOP": top}
    constants |= dict(zip(("SMALLEST", "CEILING"), fp32_scale_range(top), strict=True), CARD=card.capability)
    blank = scheme.empty(2, columns, "meta")  # What has two rows here has one for each of the input's.
    results = (own for own in (blank.codes, blank.scales, blank.outer_scales) if own is not None)
    return _Plan(tuple((len(own) % 2, own.shape[1], own.dtype) for own in results), spans, pieces, constants)


def _stored_scheme(
    element: str, scale: str, block_columns: int, block_rows: int, outer_block: Any, is_static: bool
) -> Scheme:
    """Static INT8 gets a copy of its scale for each row, which is NaN if the row holds one."""
    height = 1 if is_static and element == "int8" else block_rows
    return Scheme(element, scale, height, block_columns, outer_block and tuple(outer_block))


@cache
def _pieces(columns: int, span: int, rotation: int) -> tuple[int, dict[str, int]]:
    """How many programs share a row, and the constants with which each takes `span` columns."""
    length = min(span, columns)
    width = max(triton.next_power_of_2(triton.cdiv(length, MOST_PIECES)), NARROWEST_PIECE)
    sizes = {"PIECES": triton.cdiv(length, width), "WIDTH": width, "GROUP": group_for(rotation, columns)}
    return triton.cdiv(columns, span), sizes | {"num_warps": width // NARROWEST_PIECE, "maxnreg": MOST_REGISTERS}
