"""ComfyUI's own W4A8 and W6A8, which take the place of dqc's trellis codes in a file for it.

A weight is rotated. Each code names a level, 16 neighbours share an E4M3 scale, and each row has an FP32 scale.
ComfyUI rounds level × group scale to INT8, and multiplies that as W8A8.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from dqc.checkpoint.foreign.comfy import unpack_planes
from dqc.checkpoint.tensor_files import Piece
from dqc.quant_methods import WHOLE, Quantized, QuantSpec, Scheme, int8
from dqc.quant_methods.element import ELEMENTS, Element, register
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.scales import SCALES
from dqc.quant_methods.weight import Fields

GROUP = 16
# Lloyd's algorithm on normal values, alternating with the search for scales below.
_MAGNITUDES = (0.052, 0.156, 0.266, 0.385, 0.511, 0.646, 0.8, 1.0)
# Bits -> each code's level. Only the 4-bit levels are ours to choose, and the file holds them.
# ComfyUI never writes the 6-bit code 0, so here it stands for the same as 1, and is packed as that.
LEVELS = {4: (*(-level for level in reversed(_MAGNITUDES)), *_MAGNITUDES), 6: (-31, *range(-31, 32))}
# The scales that are tried for a group, in E4M3 codes from the one that puts its largest value on the top level.
SCALE_STEPS = (-1, 0, 1, 2, 3)
METHOD_BITS = {"w4a8": 4, "w6a8": 6}
# Halves of an INT8 step, to either side of zero.
_CELLS = 256


@dataclass(frozen=True)
class GroupedScheme(Scheme):
    """Chooses scales and codes by the INT8 values that they decode to. `dequantize` leaves that last rounding out."""

    @property
    def is_rotated_by_default(self) -> bool:
        return True

    def quantize(self, matrix: Tensor, amax: Tensor | None = None) -> Quantized:
        rotated, e4m3 = rotate(matrix, self.rotation), SCALES[self.scale]
        row_scales = SCALES["fp32"].encode(rotated.abs().amax(1, keepdim=True), int8.LARGEST)
        targets = (rotated / row_scales).nan_to_num_(0).view(len(matrix), -1, GROUP)
        cells = (2 * targets).floor_().int() + _CELLS
        codes, values = _nearest(self.bits, matrix.device)

        def places(scales: Tensor) -> Tensor:
            return scales.view(torch.uint8).int()[..., None] * (2 * _CELLS) + cells

        first = e4m3.encode(targets.abs().amax(2), ELEMENTS[self.element].largest)
        candidates = [e4m3.neighbour(first, step).view(torch.uint8) for step in SCALE_STEPS]
        errors = [_looked_up(values, places(scales)).sub_(targets).square_().sum(2) for scales in candidates]
        best = torch.stack(candidates, 2).gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))[..., 0]
        packed = _pack(_looked_up(codes, places(best)).flatten(1), self.bits)
        return Quantized(self, packed, best.view(e4m3.dtype), matrix.shape[1], row_scales)


def in_comfyuis_format(spec: QuantSpec) -> QuantSpec:
    element = _ELEMENTS[spec.method].name
    return replace(spec, weights=GroupedScheme(element, "e4m3", 1, GROUP, (1, WHOLE), spec.weights.rotation))


def grouped_pieces(name: str, bits: int, bands: Iterable[Fields]) -> Iterator[Piece]:
    written = 0
    for fields in bands:
        codes, group_scales = fields["weight_codes"], fields["weight_scale"]
        yield Piece(f"{name}.weight", written * codes.shape[1], codes.view(torch.int8))
        yield Piece(f"{name}.weight_s_rel", written * group_scales.shape[1], group_scales)
        yield Piece(f"{name}.weight_s_channel", written, fields["weight_scale_2"].flatten())
        written += len(codes)
    if bits == 4:
        yield Piece(f"{name}.weight_codebook", 0, _levels(bits, torch.device("cpu")))


def _levels(bits: int, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[bits], dtype=torch.float32, device=device)


@cache
def _nearest(bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each scale and each cell, flattened: the nearest code, and its INT8 value.

    The values are whole numbers, so the nearest changes only at multiples of a half, and one lookup finds it exactly.
    """
    cpu = torch.device("cpu")
    scales = torch.arange(0x7F, dtype=torch.uint8, device=cpu).view(torch.float8_e4m3fn).float()
    grids = (scales[:, None] * _levels(bits, cpu)).round().clamp(-int8.LARGEST, int8.LARGEST)
    centres = (torch.arange(-_CELLS, _CELLS, device=cpu) + 0.5) / 2
    codes = (grids[:, None, :] - centres[:, None]).abs().argmin(2)
    return codes.flatten().to(device, torch.uint8), grids.gather(1, codes).flatten().to(device)


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view(places.shape)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """A row is its codes' low four bits, then any others. Earlier columns take a byte's lower bits."""
    codes = codes.clamp_min(1) if bits == 6 else codes
    planes = [codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4]
    if bits == 6:
        high = codes >> 4
        planes.append(high[:, ::4] | high[:, 1::4] << 2 | high[:, 2::4] << 4 | high[:, 3::4] << 6)
    return torch.cat(planes, 1)


def _codes_of(bits: int, values: Tensor) -> Tensor:
    levels = _levels(bits, values.device)
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2)


def _round(bits: int, values: Tensor) -> Tensor:
    return _levels(bits, values.device)[_codes_of(bits, values)]


def _encode(bits: int, values: Tensor) -> Tensor:
    return _pack(_codes_of(bits, values).to(torch.uint8), bits)


def _decode(bits: int, packed: Tensor) -> Tensor:
    return _levels(bits, packed.device)[unpack_planes(packed, bits)]


def _element(bits: int) -> Element:
    round_, encode, decode = (partial(function, bits) for function in (_round, _encode, _decode))
    return Element(f"comfy{bits}", bits, LEVELS[bits][-1], torch.uint8, round_, encode, decode)


# As elements, plans know their size and GPTQ can choose their codes.
_ELEMENTS = {method: register(_element(bits)) for method, bits in METHOD_BITS.items()}
