"""Quantize a weight a few rows at a time, so that neither it nor an FP32 copy has to be in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from dqc.errors import DqcError
from dqc.kernels.cpu import launchers
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.convolution import balanced
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.trellis import quantize_rows
from dqc.quant_methods.weight import fields_of

# Values in a piece. On a CPU the FP32 temporaries then stay in cache; a GPU wants fewer launches.
CPU_PIECE = 1 << 19
ACCELERATOR_PIECE = 1 << 24
# A trellis code's search has four times the temporaries.
ACCELERATOR_TRELLIS_PIECE = 1 << 22


@dataclass(frozen=True)
class WeightSource:
    """A weight seen as a matrix, whose rows `read(start, stop)` fetches from a file or from memory."""

    name: str
    rows: int
    columns: int
    read: Callable[[int, int], Tensor]
    # Of a W8A8 convolution: how many taps of one frame are rounded together, and the channels that each has.
    taps: tuple[int, int] | None = None

    @classmethod
    def of(cls, name: str, weight: Tensor) -> WeightSource:
        return cls(name, weight.shape[0], weight[0].numel(), lambda start, stop: weight.detach()[start:stop])


def largest_magnitude(source: WeightSource, scheme: Scheme, device: torch.device) -> Tensor:
    # Not a list: a small tensor kept from each piece would pin that piece's freed memory in the heap.
    maxima = (rotate(piece, scheme.rotation).abs().amax() for _, piece in _pieces(source, scheme, device))
    return reduce(torch.maximum, maxima).reshape(1, 1)


def quantize_pieces(
    source: WeightSource, scheme: Scheme, device: torch.device, amax: Tensor | None = None
) -> Iterator[tuple[int, Quantized]]:
    """Yield (first row, quantized rows). Together they are, bit for bit, the weight quantized at once.

    `amax` is the largest magnitude among several weights that share one tensor scale.
    """
    if scheme.has_tensor_scale and amax is None:
        amax = largest_magnitude(source, scheme, device)
    for start, piece in _pieces(source, scheme, device):
        quantized = _quantize(piece, scheme, amax)
        require_finite(source.name, quantized.multipliers)
        yield start, balanced(quantized, piece, *source.taps) if source.taps else quantized


def quantize_weight(source: WeightSource, scheme: Scheme, device: torch.device) -> Quantized:
    whole = scheme.empty(source.rows, source.columns, device)
    for start, piece in quantize_pieces(source, scheme, device):
        places = fields_of(whole.row_slice(start, start + piece.rows))
        for field, values in fields_of(piece).items():
            places[field].copy_(values)
    return whole


def require_finite(name: str, values: Tensor) -> None:
    if values.is_floating_point() and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise DqcError(
            f"The tensor {name} holds NaN or Inf (as {values.dtype}). The source model is damaged, or too large "
            "for that dtype: download or export it again, or load it in bfloat16."
        )


def _quantize(piece: Tensor, scheme: Scheme, amax: Tensor | None) -> Quantized:
    """The bits of `scheme.quantize`, with the CPU kernels doing what they can."""
    if not (piece.is_cpu and launchers.covers(scheme.decoded)):
        return scheme.quantize(piece, amax)
    if scheme.trellis is None:
        return Quantized(scheme, *launchers.quantize_int8_rows(piece, scheme.rotation), piece.shape[1])
    rotated = launchers.rotate_quickly(piece.float(), scheme.rotation)
    return Quantized(scheme, *quantize_rows(scheme.trellis, rotated), piece.shape[1])


def _pieces(source: WeightSource, scheme: Scheme, device: torch.device) -> Iterator[tuple[int, Tensor]]:
    unit = max(scheme.block_rows, 1)
    values = CPU_PIECE if device.type == "cpu" else ACCELERATOR_TRELLIS_PIECE if scheme.trellis else ACCELERATOR_PIECE
    step = max(values // (source.columns * unit), 1) * unit
    for start in range(0, source.rows, step):
        yield start, source.read(start, min(start + step, source.rows)).to(device).flatten(1)
