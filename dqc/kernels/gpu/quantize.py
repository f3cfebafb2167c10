"""Quantize activations in one pass over memory. The twins are `Scheme.quantize` and `Scheme.fake_quantize`.

Only a scale that follows the whole tensor takes a pass more, which reads the tensor and writes nothing.
A scheme that the kernel does not cover is left to its twin. The `traced_` forms are for `torch.compile`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from dqc.kernels import swizzle
from dqc.kernels.gpu import launch, quantize_kernels
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Quantized, Scheme
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.scales import fp32_scale_range
from dqc.quant_methods.scheme import ELEMENTS, SCALES, StaticScheme, narrow_to

# A row that shares a scale must fit a program's registers.
WIDEST_ROW = 32768
# Sixteen values a thread let two passes of the rotation run without a shuffle. Five pieces are 80 registers.
VALUES_PER_THREAD, MOST_PIECES = 16, 5
# With more, a multiprocessor would hold one wide row at a time, and idle while it loads.
MOST_REGISTERS = 128
NARROWEST_PIECE = 32 * VALUES_PER_THREAD
# Where no scale needs more, a program takes this many columns.
USUAL_SPAN = 1024


def covers(scheme: Scheme, columns: int) -> bool:
    width, outer = scheme.block_columns, scheme.outer_block
    if scheme.element not in ("int8", "e4m3", "e2m1") or columns > WIDEST_ROW:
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
    (rows, columns), device = x.shape, x.device
    plan, given = _plan_for(scheme, columns, device)
    if plan is None:
        return scheme.quantize(x)
    results = [torch.empty(height or rows, width, dtype=dtype, device=device) for height, width, dtype in plan.results]
    codes, scales, outer_scales = results[0], results[1], results[2] if scheme.outer_block else None
    if scheme.block_columns:
        plan.run(x, rows, codes, outer_scales, scales, given)
    else:  # To the kernel, a row's or a tensor's only scale is an outer one.
        plan.run(x, rows, codes, scales, None, given)
    return Quantized(plan.scheme, codes, scales, columns, outer_scales)


def quantize_swizzled(x: Tensor, scheme: Scheme) -> list[Tensor]:
    """The codes, the block scales as `swizzle` lays them out, and the outer scales if there are any."""
    rows, columns = x.shape
    plan, given = _plan_for(scheme, columns, x.device, swizzled=True)
    if plan is None:
        codes, scales, *outer_scales = tensors_of(scheme.quantize(x))
        return [codes, swizzle.swizzle(scales), *outer_scales]
    codes, tiles, *outer_scales = empty_results(plan.scheme, rows, columns, x.device, swizzled=True)
    swizzle.zero_padding(tiles, rows, plan.results[1][1])
    plan.run(x, rows, codes, outer_scales[0] if outer_scales else None, tiles, given)
    return [codes, tiles, *outer_scales]


def fake_quantize(x: Tensor, scheme: Scheme) -> Tensor:
    rows, columns = x.shape
    plan, given = _plan_for(scheme, columns, x.device)
    if plan is None:
        return narrow_to(scheme.fake_quantize(x), x.dtype)
    values = x.new_empty(rows, columns)
    plan.run(x, rows, values, None, None, given)
    return values


def rotate(x: Tensor, rotation: int) -> Tensor:
    (rows, columns), x = x.shape, x.contiguous()
    out, (spans, pieces) = torch.empty_like(x), _pieces(columns, USUAL_SPAN, rotation)
    launch.launch(quantize_kernels.rotate, (rows, spans), x, out, columns, columns, **pieces)
    return out


def stored_scheme(scheme: Scheme) -> Scheme:
    """The scheme of the result. Static INT8 gets a copy of its scale for each row, which is NaN if the row has one."""
    height = 1 if isinstance(scheme, StaticScheme) and scheme.element == "int8" else scheme.block_rows
    return Scheme(scheme.element, scheme.scale, height, scheme.block_columns, scheme.outer_block, scheme.rotation)


def tensors_of(quantized: Quantized) -> list[Tensor]:
    return [own for own in (quantized.codes, quantized.scales, quantized.outer_scales) if own is not None]


def empty_results(scheme: Scheme, rows: int, columns: int, device: torch.device, swizzled: bool) -> list[Tensor]:
    codes, scales, *outer_scales = tensors_of(stored_scheme(scheme).empty(rows, columns, device))
    return [codes, swizzle.empty_tiles(rows, scales.shape[1], device) if swizzled else scales, *outer_scales]


def format_constants(scheme: Scheme, is_static: bool) -> dict[str, Any]:
    """A scheme, as the kernels take it."""
    outer = _outer_block(scheme)
    source = "none" if outer is None else "static" if is_static else "span" if outer[0] == 1 else "measured"
    top = ELEMENTS[scheme.element].largest * SCALES[scheme.scale].top
    smallest, ceiling = fp32_scale_range(top)
    constants = {"BLOCK": scheme.block_columns, "ELEMENT": scheme.element, "SCALE": scheme.scale, "OUTER": source}
    return constants | {"TOP": top, "SMALLEST": smallest, "CEILING": ceiling}


def _outer_block(scheme: Scheme) -> tuple[int, int] | None:
    return scheme.outer_block or (None if scheme.block_columns else (scheme.block_rows, WHOLE))


@dataclass(frozen=True, eq=False)
class _Plan:
    """All that a scheme and a width decide, worked out once."""

    scheme: Scheme
    columns: int
    # Height (0 for as many rows as the input has), width and dtype.
    results: tuple[tuple[int, int, torch.dtype], ...]
    spans: int
    pieces: dict[str, int]
    constants: dict[str, Any]

    def run(
        self, x: Tensor, rows: int, out: Tensor, outer: Tensor | None, blocks: Tensor | None, given: Tensor | None
    ) -> None:
        row_stride, column_stride = x.stride()
        if column_stride != 1:
            x, row_stride = x.contiguous(), self.columns
        if self.constants["OUTER"] == "measured":
            given, grid = x.new_zeros(1, dtype=torch.int32), (rows, self.spans)
            launch.launch(quantize_kernels.measure, grid, x, given, self.columns, row_stride, **self.pieces)
        # The other tensors are new, or hold one value.
        kind = self, rows, row_stride, x.dtype, x.data_ptr() & 15, out.dtype
        launch.run(kind, self._bind, x, out, outer, blocks, given, row_stride)

    def _bind(self, *arguments: Any) -> launch.Call:
        sizes = {"columns": self.columns, "code_bytes": self.results[0][1], "blocks_across": self.results[1][1]}
        grid = len(arguments[0]), self.spans
        return launch.bind(quantize_kernels._quantize, grid, arguments, sizes | self.pieces | self.constants)


def _plan_for(
    scheme: Scheme, columns: int, device: torch.device, swizzled: bool = False
) -> tuple[_Plan | None, Tensor | None]:
    """With the static scale, which is no part of a plan."""
    if isinstance(scheme, StaticScheme):
        return _plan(stored_scheme(scheme), True, swizzled, columns, launch.card_of(device)), scheme.tensor_scale
    return _plan(scheme, False, swizzled, columns, launch.card_of(device)), None


@cache
def _plan(scheme: Scheme, is_static: bool, swizzled: bool, columns: int, card: launch.Card) -> _Plan | None:
    if not covers(scheme, columns):
        return None
    outer = _outer_block(scheme)
    spans, pieces = _pieces(columns, (outer[1] or columns) if outer else USUAL_SPAN, scheme.rotation)
    constants = format_constants(scheme, is_static) | {"SWIZZLED": swizzled, "CARD": card.capability}
    blanks = tensors_of(scheme.empty(2, columns, "meta"))  # What has two rows here has one for each of the input's.
    results = tuple((len(blank) % 2, blank.shape[1], blank.dtype) for blank in blanks)
    return _Plan(scheme, columns, results, spans, pieces, constants)


@cache
def _pieces(columns: int, span: int, rotation: int) -> tuple[int, dict[str, int]]:
    """How many programs share a row, and the constants with which each takes `span` columns."""
    length = min(span, columns)
    width = max(triton.next_power_of_2(triton.cdiv(length, MOST_PIECES)), NARROWEST_PIECE)
    sizes = {"PIECES": triton.cdiv(length, width), "WIDTH": width, "GROUP": group_for(rotation, columns)}
    return triton.cdiv(columns, span), sizes | {"num_warps": width // NARROWEST_PIECE, "maxnreg": MOST_REGISTERS}


def traced_quantize(x: Tensor, scheme: Scheme) -> Quantized:
    codes, scales, *outer_scales = triton_quantize(x, *_flatten(scheme))
    return Quantized(stored_scheme(scheme), codes, scales, x.shape[1], *outer_scales)


def traced_quantize_swizzled(x: Tensor, scheme: Scheme) -> list[Tensor]:
    return triton_quantize_swizzled(x, *_flatten(scheme))


def traced_fake_quantize(x: Tensor, scheme: Scheme) -> Tensor:
    """In `x`'s dtype."""
    return triton_fake_quantize(x, *_flatten(scheme))


def _flatten(scheme: Scheme) -> tuple[Any, ...]:
    """An operator takes no dataclass."""
    tensor_scale = scheme.tensor_scale if isinstance(scheme, StaticScheme) else None
    blocks = scheme.block_rows, scheme.outer_block
    return scheme.element, scheme.scale, scheme.block_columns, scheme.rotation, *blocks, tensor_scale


def _unflatten(
    element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Any = None, tensor_scale: Tensor | None = None,
) -> Scheme:  # fmt: skip
    fields = element, scale, block_rows, block_columns, outer_block and tuple(outer_block), rotation
    return Scheme(*fields) if tensor_scale is None else StaticScheme(*fields, tensor_scale)


@operator(lambda x, *scheme: empty_results(_unflatten(*scheme), x.shape[0], x.shape[1], x.device, swizzled=False))
def triton_quantize(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """The codes, the scales, and the outer scales if there are any."""
    scheme = _unflatten(element, scale, block_columns, rotation, block_rows, outer_block, tensor_scale)
    return tensors_of(quantize(x, scheme))


@operator(lambda x, *scheme: empty_results(_unflatten(*scheme), x.shape[0], x.shape[1], x.device, swizzled=True))
def triton_quantize_swizzled(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    scheme = _unflatten(element, scale, block_columns, rotation, block_rows, outer_block, tensor_scale)
    return quantize_swizzled(x, scheme)


@operator(lambda x, *scheme: x.new_empty(x.shape))
def triton_fake_quantize(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    scheme = _unflatten(element, scale, block_columns, rotation, block_rows, outer_block, tensor_scale)
    return fake_quantize(x, scheme)


@operator(lambda x, rotation: x.new_empty(x.shape))
def triton_rotate(x: Tensor, rotation: int) -> Tensor:
    """The twin is `rotation.rotate`, narrowed to `x`'s dtype. Weight-only layers rotate without quantizing."""
    return rotate(x, rotation)
