"""The one-pass quantizer as operators, which is how `torch.compile` sees it. Each is for a scheme that it `covers`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dqc.kernels.gpu import quantize_launch
from dqc.kernels.gpu.quantize_launch import (
    MOST_PIECES,
    MOST_REGISTERS,
    NARROWEST_PIECE,
    WIDEST_ROW,
    covers,
    empty_results,
    stored_scheme,
    tensors_of,
)
from dqc.kernels.operator import operator
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.scheme import StaticScheme

__all__ = ["MOST_PIECES", "MOST_REGISTERS", "NARROWEST_PIECE", "WIDEST_ROW", "covers", "fake_quantize", "quantize"]


def quantize(x: Tensor, scheme: Scheme) -> Quantized:
    codes, scales, *outer_scales = triton_quantize(x, *_flatten(scheme))
    return Quantized(stored_scheme(scheme), codes, scales, x.shape[1], *outer_scales)


def quantize_swizzled(x: Tensor, scheme: Scheme) -> list[Tensor]:
    return triton_quantize_swizzled(x, *_flatten(scheme))


def fake_quantize(x: Tensor, scheme: Scheme) -> Tensor:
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
    return tensors_of(quantize_launch.quantize(x, scheme))


@operator(lambda x, *scheme: empty_results(_unflatten(*scheme), x.shape[0], x.shape[1], x.device, swizzled=True))
def triton_quantize_swizzled(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    scheme = _unflatten(element, scale, block_columns, rotation, block_rows, outer_block, tensor_scale)
    return quantize_launch.quantize_swizzled(x, scheme)


@operator(lambda x, *scheme: x.new_empty(x.shape))
def triton_fake_quantize(
    x: Tensor, element: str, scale: str, block_columns: int, rotation: int,
    block_rows: int = 1, outer_block: Sequence[int] | None = None, tensor_scale: Tensor | None = None,
) -> Tensor:  # fmt: skip
    scheme = _unflatten(element, scale, block_columns, rotation, block_rows, outer_block, tensor_scale)
    return quantize_launch.fake_quantize(x, scheme)


@operator(lambda x, rotation: x.new_empty(x.shape))
def triton_rotate(x: Tensor, rotation: int) -> Tensor:
    """The twin is `rotation.rotate`, narrowed to `x`'s dtype. Weight-only layers rotate without quantizing."""
    return quantize_launch.rotate(x, rotation)
