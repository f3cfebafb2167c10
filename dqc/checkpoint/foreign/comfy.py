"""ComfyUI's ways of saying how a layer is quantized.

A layer is described by its own `comfy_quant` tensor or by the header's `_quantization_metadata`. Older files have one
`scaled_fp8` marker for the whole model. FP8 with neither a description nor a scale is a plain cast.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.foreign import roundings
from dqc.checkpoint.foreign.layers import FP8_LABELS, Usage, plain_cast, require_fields, scaled_weight
from dqc.checkpoint.foreign.swizzle import swap_nibbles
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight, Tensors
from dqc.checkpoint.lazy_tensors import Computed, mapped
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor, read_metadata
from dqc.errors import DqcError
from dqc.io.text import parse_json
from dqc.quant_methods.rotation import GROUPS, rotate

MARKER, DESCRIPTOR, METADATA_KEY = "scaled_fp8", "comfy_quant", "_quantization_metadata"
MAX_DESCRIPTOR_BYTES = 1 << 16
# Format -> the dtype of its codes.
FORMATS = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "int8_tensorwise": torch.int8,
    "mxfp8": torch.float8_e4m3fn,
    "nvfp4": torch.uint8,
    "convrot_w4a4": torch.int8,
    "asym_w4a8_int8": torch.int8,
    "w6a8_int8": torch.int8,
}
# Files hold these formats' one-byte block scales under any one-byte dtype.
SCALE_BYTES = {"mxfp8": torch.uint8, "nvfp4": torch.float8_e4m3fn}
# Bits in a code -> the bits in each of a row's planes, which follow each other, lowest bits first.
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def is_description(name: str) -> bool:
    return name.rpartition(".")[2] in (MARKER, DESCRIPTOR)


@dataclass(frozen=True)
class ComfyLayers:
    # The markers and descriptors, by their names in the file.
    descriptions: Tensors
    metadata: dict[str, Any]
    # ComfyUI never quantizes a text encoder's activations.
    is_weight_only: bool

    @classmethod
    def of(cls, tensors: Tensors, is_weight_only: bool) -> ComfyLayers:
        metadata: dict[str, Any] = {}
        for path in {tensor.path for tensor in tensors.values() if tensor.path.suffix.lower() == ".safetensors"}:
            try:
                metadata |= parse_json(read_metadata(path).get(METADATA_KEY, '{"layers": {}}'))["layers"]
            except (ValueError, KeyError, TypeError) as error:
                raise DqcError(f"The quantization metadata in {path} is damaged. Export it again.") from error
        return cls({name: tensor for name, tensor in tensors.items() if is_description(name)}, metadata, is_weight_only)

    def read(self, layer: str, own: Tensors) -> ReadableTensor:
        codes = own["weight_codes"]
        if (described := self._description(layer, codes.path)) is not None:
            return self._described(layer, own, described)
        if codes.dtype in FP8_LABELS and own.keys() <= {"weight_codes", "input_scale"}:
            return plain_cast(codes)
        require_fields(layer, own, "weight_scale")
        markers = [name for name in self.descriptions if layer.startswith(name.removesuffix(MARKER))]
        # With no marker, only FP8 under one scale is unambiguous: other codes may be rotated, or packed either way.
        if not codes.dtype.is_floating_point or not (markers or own["weight_scale"].numel == 1):
            raise DqcError(
                f"{layer} in {codes.path} is quantized, but the file does not say how. Start from the original."
            )
        # A marker of two elements asks for unquantized activations.
        is_wide = self.descriptions[max(markers, key=len)].numel == 2 if markers else "input_scale" not in own
        activations = self._activations("float8_e4m3fn", own, is_wide)
        return scaled_weight(layer, _with_input_scale(own), Usage(activations))

    def _activations(self, format_name: str, own: Tensors, asks_for_full_precision: bool) -> str:
        """As ComfyUI runs the layer on a GPU that has the format. It quantizes the inputs of linear layers alone."""
        if self.is_weight_only or len(own["weight_codes"].shape) != 2:
            return "none"
        if FORMATS[format_name] == torch.int8:  # These kernels quantize their own input, whatever the file asks for.
            return "dynamic"
        if asks_for_full_precision:
            return "none"
        if format_name == "nvfp4":
            return "static" if "input_scale" in own else "tensor"
        return "dynamic" if format_name == "mxfp8" else "static"

    def _description(self, layer: str, path: Path) -> dict[str, Any] | None:
        try:
            if descriptor := self.descriptions.get(f"{layer}.{DESCRIPTOR}"):
                if descriptor.nbytes > MAX_DESCRIPTOR_BYTES:
                    raise ValueError("it is too long")
                described = parse_json(descriptor.whole().numpy().tobytes())
            else:
                bare = layer.removeprefix("model.").removeprefix("diffusion_model.")
                names = [name for name in (layer, bare, f"model.diffusion_model.{bare}") if name in self.metadata]
                if not names:
                    return None
                described = self.metadata[names[0]]
            return {"format": described} if isinstance(described, str) else {**described.get("params", {}), **described}
        except (ValueError, TypeError, AttributeError) as error:
            raise DqcError(f"{path} does not say how {layer} is quantized. Export it again.") from error

    def _described(self, layer: str, own: Tensors, described: dict[str, Any]) -> ReadableTensor:
        codes, name = own["weight_codes"], str(described.get("format"))
        if name not in FORMATS:
            raise DqcError(
                f"{layer} in {codes.path} is in ComfyUI's format {name}, and dqc reads only: {', '.join(FORMATS)}. "
                "Start from the original weights."
            )
        if codes.dtype != FORMATS[name] or len(codes.shape) < 2 or not codes.numel:
            raise DqcError(
                f"{layer} in {codes.path} should be {name}, but is {codes.dtype} {list(codes.shape)}. Export it again."
            )
        require_fields(layer, own, "weight_scale")
        unpack = PACKED_READERS.get(name)
        rotation = described.get("convrot_groupsize", GROUPS[0]) if unpack or described.get("convrot") else 0
        if type(rotation) is not int or rotation not in (0, *GROUPS):
            raise DqcError(
                f"{layer} in {codes.path} is rotated in groups of {rotation}, and dqc rotates in groups of up to "
                f"{GROUPS[0]}. Start from the original weights."
            )
        activations = self._activations(name, own, bool(described.get("full_precision_matrix_mult")))
        own = _with_input_scale(own)
        usage = Usage(activations, rotation=rotation, is_swizzled=name in SCALE_BYTES)
        if name in SCALE_BYTES and own["weight_scale"].dtype.itemsize == 1:
            own = own | {"weight_scale": replace(own["weight_scale"], dtype=SCALE_BYTES[name])}
        if name == "nvfp4":
            own = own | {"weight_codes": mapped(codes, swap_nibbles, codes.dtype, codes.shape)}
        weight = unpack(layer, own, usage, described) if unpack else scaled_weight(layer, own, usage)
        if rotation and weight.shape[1] % rotation:
            raise DqcError(f"{layer} in {codes.path} is too narrow for rotated groups of {rotation}. Export it again.")
        return weight


def _with_input_scale(own: Tensors) -> Tensors:
    """ComfyUI casts FP8 activations under a scale of 1 if the file has none, and so clips them at ±448."""
    return {"input_scale": HeldTensor.of(own["weight_codes"].path, torch.ones(()))} | own


def _w4a4(layer: str, own: Tensors, usage: Usage, described: Mapping[str, Any]) -> ReadableTensor:
    """Two's complement INT4 under one scale a row."""

    def signed(packed: Tensor) -> Tensor:
        return ((unpack_planes(packed, 4) ^ 8) - 8).to(torch.int8)

    packed = own["weight_codes"]
    codes = mapped(packed, signed, torch.int8, (packed.shape[0], 2 * packed.shape[1]))
    weight = scaled_weight(layer, own | {"weight_codes": codes}, usage)
    rounding = roundings.rotated(roundings.signed_integers(4), usage.rotation)
    return Dequantized.of("W4A4", weight, rounding, usage.activations != "none")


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
    columns = groups * group if type(group) is int else 0
    bits = next((bits for bits in PLANES if columns * bits == packed.shape[1] * 8), 0)
    shapes = ((group_scales, (rows, groups)), (codebook, (1 << bits,)), (correction, (groups, rows)))
    if not bits or any(tensor and tensor.shape != shape for tensor, shape in shapes):
        raise DqcError(f"The codes, scales and codebook of {layer} in {packed.path} do not fit. Export it again.")

    def as_int8(start: int, stop: int) -> Tensor:
        levels = codebook.whole().float() if codebook else torch.arange(1 << bits) - 2.0 ** (bits - 1)
        values = levels[unpack_planes(packed.rows(start, stop), bits)].view(stop - start, groups, -1)
        values = values * group_scales.rows(start, stop).float()[..., None]
        if not values.sum().isfinite():
            raise DqcError(f"The scales of {layer} in {packed.path} hold NaN or Inf. Download it again.")
        return values.round_().clamp_(-127, 127).to(torch.int8)

    codes = Computed(packed.path, torch.int8, (rows, packed.shape[1] * 8 // bits), as_int8)
    weight, label = scaled_weight(layer, own | {"weight_codes": codes}, usage), f"W{bits}A8"
    rounding = roundings.rotated(roundings.grouped_int8(bits, group), usage.rotation)
    if correction is None and isinstance(weight, QuantizedWeight):
        return replace(weight, unpacked_from=label, rounding=rounding)
    if correction is None:
        return replace(weight, rounding=rounding) if isinstance(weight, Dequantized) else weight

    def corrected(start: int, stop: int) -> Tensor:
        offsets = correction.whole()[:, start:stop].T.repeat_interleave(codes.shape[1] // groups, 1)
        return weight.rows(start, stop) + rotate(offsets, usage.rotation)

    values = Computed(packed.path, torch.float32, codes.shape, corrected)
    return Dequantized.of(f"{label} with zero points", values, rounding, usage.activations != "none")


def unpack_planes(packed: Tensor, bits: int) -> Tensor:
    """Within a plane's byte, earlier columns take the lower bits."""
    columns = packed.shape[1] * 8 // bits
    planes = packed.view(torch.uint8).split([columns * width // 8 for width in PLANES[bits]], dim=1)
    codes, shift = torch.zeros(len(packed), columns, dtype=torch.int32), 0
    for plane, width in zip(planes, PLANES[bits], strict=True):
        digits = plane[..., None] >> torch.arange(0, 8, width, dtype=torch.uint8) & (1 << width) - 1
        codes |= digits.flatten(1) << shift
        shift += width
    return codes


# Integers of under 8 bits. All hold weights after a Hadamard rotation (ConvRot).
PACKED_READERS = {"convrot_w4a4": _w4a4, "asym_w4a8_int8": _w4a8, "w6a8_int8": _w4a8}
