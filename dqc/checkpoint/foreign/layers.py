"""Present another tool's quantized layers as dqc's. Codes are never requantized; the tensors say what the format is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from dqc.checkpoint.layout import COMPUTE_DTYPES, QuantizationConfig, disk_fields
from dqc.checkpoint.tensor_files import ReadableTensor, commonest_dtype
from dqc.errors import DqcError
from dqc.quant_methods import METHODS, WHOLE, QuantSpec, Scheme, fp4
from dqc.quant_methods.methods import DUAL_SCALE_BLOCK, GRANULARITIES
from dqc.quant_methods.weight import empty_fields

# dqc's name on disk -> what other tools call it.
SPELLINGS = {
    "weight": ("weight", "weight_packed"),
    "weight_scale": ("weight_scale", "weight_scale_inv", "scale_weight"),
    "weight_scale_2": ("weight_scale_2", "weight_global_scale", "weight_dual_scale"),
    "input_scale": ("input_scale", "input_global_scale", "scale_input"),
    "mul_scale": ("mul_scale", "pre_quant_scale"),
}
CODE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
Tensors = dict[str, ReadableTensor]


@dataclass(frozen=True)
class Usage:
    """What a layer's tensors cannot say, and its tool's config does."""

    # "none", "static", "tensor" for one dynamic scale, or "dynamic" for the format's usual ones.
    activations: str
    # FP4 values that are stored one to an element.
    is_unpacked_fp4: bool = False
    rotation: int = 0


@dataclass(frozen=True)
class Converted(ReadableTensor):
    """`convert` maps `ratio` of the base's elements to each of its own."""

    base: ReadableTensor
    convert: Callable[[Tensor], Tensor]
    ratio: int = 1

    def read(self, start: int, stop: int) -> Tensor:
        return self.convert(self.base.read(start * self.ratio, stop * self.ratio))


def adopt(
    tensors: Mapping[str, ReadableTensor], usage_of: Callable[[str], Usage], origin: Path
) -> tuple[QuantizationConfig, Tensors]:
    """The quantization that the tensors hold, and the tensors under dqc's names, dtypes and shapes."""
    result, specs = dict(tensors), {}
    for layer in quantized_layers(tensors):
        own = {role: key for role, names in SPELLINGS.items() for n in names if (key := f"{layer}.{n}") in tensors}
        usage = usage_of(layer)
        for role in ("weight", "weight_scale", *["input_scale"] * (usage.activations == "static")):
            if role not in own:
                raise DqcError(
                    f"{origin} lacks the {role} of its quantized layer {layer}. Download or export it again."
                )
        spec, columns = _spec(layer, {role: tensors[key] for role, key in own.items()}, usage, origin)
        rows = tensors[own["weight"]].shape[0]
        for key in own.values():
            del result[key]
        for name, blank in disk_fields(layer, spec, empty_fields(spec, rows, columns, "meta")).items():
            key = own[name.rpartition(".")[2].removesuffix("_inv")]
            result[name] = _as_dqc(key, tensors[key], blank, usage)
        specs[layer] = spec
    if not specs:
        raise DqcError(f"{origin} says that it is quantized, but holds no quantized layer. Export it again.")
    dense = (tensor for name, tensor in tensors.items() if "scale" not in name.rpartition(".")[2])
    return QuantizationConfig(commonest_dtype(dense, COMPUTE_DTYPES.values()), specs), result


def quantized_layers(tensors: Mapping[str, ReadableTensor]) -> list[str]:
    """Those with codes or with a scale, so that the lack of either is noticed."""
    parts = ((*name.rpartition("."), tensor) for name, tensor in tensors.items())
    found = (
        layer
        for layer, _, field, tensor in parts
        if field in SPELLINGS["weight_scale"] or (field in SPELLINGS["weight"] and tensor.dtype in CODE_DTYPES)
    )
    return list(dict.fromkeys(found))


def _spec(layer: str, own: Tensors, usage: Usage, origin: Path) -> tuple[QuantSpec, int]:
    codes, scales = own["weight"], own["weight_scale"]
    elements = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.uint8: "e2m1"}
    element = "e2m1" if usage.is_unpacked_fp4 else elements.get(codes.dtype)
    if len(codes.shape) >= 2 and codes.numel and element:
        rows = codes.shape[0]
        columns = codes.numel // rows * (2 if codes.dtype == torch.uint8 else 1)
        for method, weights in _schemes(element, scales.dtype, "weight_scale_2" in own):
            grid = weights.empty(rows, columns, "meta").scales.shape
            if scales.shape == grid or (scales.numel == grid.numel() and scales.shape in ((), (grid[0],))):
                inputs = _activations(method, weights, usage)
                static = usage.activations == "static"
                spec = QuantSpec(method, weights, inputs, smoothing="mul_scale" in own, static_activations=static)
                return spec.rotated(usage.rotation), columns
    raise DqcError(
        f"{layer} in {origin} has {codes.dtype} {list(codes.shape)} weights with {scales.dtype} {list(scales.shape)} "
        "scales. Either a scale is missing, or dqc does not know that layout: start from the original weights."
    )


def _schemes(element: str, scale_dtype: torch.dtype, has_outer_scale: bool) -> list[tuple[str, Scheme]]:
    if scale_dtype == torch.float8_e4m3fn:
        nvfp4 = replace(METHODS["nvfp4"], scale="e4m3_best", outer_block=(WHOLE, WHOLE))
        return [("nvfp4", nvfp4)] if element == "e2m1" and has_outer_scale else []
    if scale_dtype == torch.uint8:
        method = {"e4m3": "mxfp8", "e2m1": "mxfp4"}.get(element)
        outer_block = DUAL_SCALE_BLOCK if has_outer_scale else None
        return [(method, replace(METHODS[method], scale="e8m0_best", outer_block=outer_block))] if method else []
    if element == "e2m1" or has_outer_scale or not scale_dtype.is_floating_point:
        return []
    blocks = [(1, WHOLE), *(weights for weights, _ in GRANULARITIES.values())]
    return [("int8" if element == "int8" else "fp8", Scheme(element, "fp32", *block)) for block in blocks]


def _activations(method: str, weights: Scheme, usage: Usage) -> Scheme | None:
    if usage.activations == "none":
        return None
    if weights.block_rows > 1:
        return replace(weights, block_rows=1)
    if usage.activations == "tensor":
        return replace(weights, block_rows=WHOLE)
    return replace(METHODS[method], outer_block=weights.outer_block) if method == "mxfp4" else METHODS[method]


def _as_dqc(key: str, stored: ReadableTensor, blank: Tensor, usage: Usage) -> ReadableTensor:
    def pack(values: Tensor) -> Tensor:
        codes = fp4.E2M1.encode(values.to(torch.float32, copy=True))
        if not torch.equal(fp4.E2M1.decode(codes), values.float()):
            raise DqcError(f"{key} in {stored.path} should hold FP4 values, and does not. Export it again.")
        return codes

    def scale(values: Tensor) -> Tensor:
        return values.float().reciprocal() if key.endswith("global_scale") else values.to(blank.dtype)

    ratio = 2 if usage.is_unpacked_fp4 and key.endswith(".weight") else 1
    if stored.numel != ratio * blank.numel():
        raise DqcError(
            f"{key} in {stored.path} is {list(stored.shape)}, which does not fit its layer. Export it again."
        )
    return Converted(stored.path, blank.dtype, tuple(blank.shape), stored, pack if ratio == 2 else scale, ratio)
