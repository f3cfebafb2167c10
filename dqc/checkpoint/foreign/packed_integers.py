"""ComfyUI's integer formats of under 8 bits. All hold weights after a Hadamard rotation (ConvRot)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.foreign.layers import Usage, require_fields, scaled_weight
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight, Tensors
from dqc.checkpoint.lazy_tensors import Computed, mapped
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError
from dqc.quant_methods.rotation import rotate

# Bits in a code -> the bits in each of a row's planes, which follow each other, lowest bits first.
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def _w4a4(layer: str, own: Tensors, usage: Usage, described: Mapping[str, Any]) -> ReadableTensor:
    """Two's complement INT4 under one scale a row."""

    def signed(packed: Tensor) -> Tensor:
        return ((_unpack(packed, 4) ^ 8) - 8).to(torch.int8)

    packed = own["weight_codes"]
    codes = mapped(packed, signed, torch.int8, (packed.shape[0], 2 * packed.shape[1]))
    return Dequantized.of("W4A4", scaled_weight(layer, own | {"weight_codes": codes}, usage))


def _w4a8(layer: str, own: Tensors, usage: Usage, described: Mapping[str, Any]) -> ReadableTensor:
    """A code's level times its group's scale is rounded to INT8, and ComfyUI multiplies that as W8A8. So does dqc."""
    require_fields(layer, own, "group_scale")
    own = dict(own)
    packed, group_scales = own.pop("weight_codes"), own.pop("group_scale")
    codebook, correction = own.pop("codebook", None), own.pop("correction", None)
    if group_scales.dtype == torch.uint8:
        group_scales = replace(group_scales, dtype=torch.float8_e4m3fn)
    rows, group = packed.shape[0], described.get("group_size", 16)
    groups = group_scales.numel // rows
    bits = next((bits for bits in PLANES if groups * group * bits == packed.shape[1] * 8), 0)
    shapes = ((group_scales, (rows, groups)), (codebook, (1 << bits,)), (correction, (groups, rows)))
    if not bits or any(tensor and tensor.shape != shape for tensor, shape in shapes):
        raise DqcError(f"The codes, scales and codebook of {layer} in {packed.path} do not fit. Export it again.")

    def as_int8(start: int, stop: int) -> Tensor:
        levels = codebook.whole().float() if codebook else torch.arange(1 << bits) - 2.0 ** (bits - 1)
        values = levels[_unpack(packed.rows(start, stop), bits)].view(stop - start, groups, -1)
        values = values * group_scales.rows(start, stop).float()[..., None]
        if not values.sum().isfinite():
            raise DqcError(f"The scales of {layer} in {packed.path} hold NaN or Inf. Download it again.")
        return values.round_().clamp_(-127, 127).to(torch.int8)

    codes = Computed(packed.path, torch.int8, (rows, packed.shape[1] * 8 // bits), as_int8)
    weight, label = scaled_weight(layer, own | {"weight_codes": codes}, usage), f"W{bits}A8"
    if correction is None:
        return replace(weight, unpacked_from=label) if isinstance(weight, QuantizedWeight) else weight

    def corrected(start: int, stop: int) -> Tensor:
        offsets = correction.whole()[:, start:stop].T.repeat_interleave(codes.shape[1] // groups, 1)
        return weight.rows(start, stop) + rotate(offsets, usage.rotation)

    return Dequantized.of(f"{label} with zero points", Computed(packed.path, torch.float32, codes.shape, corrected))


def _unpack(packed: Tensor, bits: int) -> Tensor:
    """Within a plane's byte, earlier columns take the lower bits."""
    columns = packed.shape[1] * 8 // bits
    planes = packed.view(torch.uint8).split([columns * width // 8 for width in PLANES[bits]], dim=1)
    codes, shift = torch.zeros(len(packed), columns, dtype=torch.int32), 0
    for plane, width in zip(planes, PLANES[bits], strict=True):
        digits = plane[..., None] >> torch.arange(0, 8, width, dtype=torch.uint8) & (1 << width) - 1
        codes |= digits.flatten(1) << shift
        shift += width
    return codes


READERS = {"convrot_w4a4": _w4a4, "asym_w4a8_int8": _w4a8, "w6a8_int8": _w4a8}
