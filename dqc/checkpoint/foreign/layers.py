"""Join another tool's codes and scales into one weight for each layer. Codes are never requantized."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.checkpoint.foreign import roundings, swizzle
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight, Tensors
from dqc.checkpoint.lazy_tensors import Computed, mapped, reshaped
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError
from dqc.quant_methods import METHODS, WHOLE, QuantSpec, Scheme, fp4
from dqc.quant_methods.methods import DUAL_SCALE_BLOCK, GRANULARITIES
from dqc.quant_methods.rotation import rotate
from dqc.quant_methods.weight import empty_fields

# dqc's name for a layer's tensor -> what other tools call it.
SPELLINGS = {
    "weight_codes": ("weight", "weight_packed"),
    "weight_scale": ("weight_scale", "weight_scale_inv", "scale_weight", "weight_s_channel"),
    "weight_scale_2": ("weight_scale_2", "weight_global_scale", "weight_dual_scale"),
    "input_scale": ("input_scale", "input_global_scale", "scale_input"),
    "mul_scale": ("mul_scale", "pre_quant_scale"),
    "low_rank_down": ("svdquant_lora_a",),
    "low_rank_up": ("svdquant_lora_b",),
    "group_scale": ("weight_s_rel",),
    "codebook": ("weight_codebook",),
    "correction": ("weight_correction",),
}
FIELD_OF = {spelling: field for field, spellings in SPELLINGS.items() for spelling in spellings}
FP8_LABELS = {torch.float8_e4m3fn: "E4M3", torch.float8_e5m2: "E5M2"}
# Ranges that calibration saw, of activations or of weights whose scale is stored too. They change no weight.
QUANTIZER_RANGE = "_quantizer._amax"
MAX_RANK = (1 << 16) - 1
ACTIVATION_SCALES = ("output_scale", "q_scale", "k_scale", "v_scale", *SPELLINGS["input_scale"])


@dataclass(frozen=True)
class Usage:
    """What a layer's tensors cannot say, and its tool's config does."""

    # "none", "static", "tensor" for one dynamic scale, or "dynamic" for the format's usual ones.
    activations: str
    # FP4 values that are stored one to an element.
    is_unpacked_fp4: bool = False
    rotation: int = 0
    is_swizzled: bool = False
    # Of the square blocks that share a scale, if the config says. Those at the edges may be partial.
    block_side: int = 0


# (layer, its tensors by dqc's names) -> its weight.
LayerReader = Callable[[str, Tensors], ReadableTensor]


def has_quantized_tensors(tensors: Tensors) -> bool:
    return bool(quantized_layers(tensors)) or any(tensor.dtype in FP8_LABELS for tensor in tensors.values())


def quantized_layers(tensors: Tensors) -> dict[str, Tensors]:
    """Those with codes or with a weight's scale, so that the lack of either is noticed."""
    layers: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        layer, _, spelling = name.rpartition(".")
        if field := FIELD_OF.get(spelling):
            if field in layers.setdefault(layer, {}):
                raise DqcError(f"{layer} in {tensor.path} has its {field} twice, once as {spelling}. Export it again.")
            is_divisor = spelling.endswith("global_scale")
            layers[layer][field] = _reciprocal(tensor) if is_divisor else tensor

    def is_quantized(own: Tensors) -> bool:
        has_codes = "weight_codes" in own and own["weight_codes"].dtype.itemsize == 1
        return has_codes or bool(own.keys() - {"weight_codes", "input_scale"})

    return {layer: own for layer, own in layers.items() if is_quantized(own)}


def decode(tensors: Tensors, read_layer: LayerReader) -> Tensors:
    """The state of the unquantized model: one `weight` for each layer, and no scales."""
    layers = quantized_layers(tensors)
    state: Tensors = {}
    for name, tensor in tensors.items():
        layer, _, spelling = name.rpartition(".")
        is_leftover = name.endswith(QUANTIZER_RANGE) or (spelling in ACTIVATION_SCALES and f"{layer}.weight" in tensors)
        if not is_leftover and not (layer in layers and spelling in FIELD_OF):
            state[name] = plain_cast(tensor) if tensor.dtype in FP8_LABELS else tensor
    for layer, own in layers.items():
        require_fields(layer, own, "weight_codes")
        state[f"{layer}.weight"] = read_layer(layer, own)
    return state


def plain_cast(tensor: ReadableTensor) -> Dequantized:
    return Dequantized.of(f"unscaled {FP8_LABELS[tensor.dtype]}", tensor, roundings.cast(tensor.dtype))


def require_fields(layer: str, own: Tensors, *fields: str) -> None:
    if missing := next((field for field in fields if field not in own), None):
        raise DqcError(
            f"{next(iter(own.values())).path} lacks the {SPELLINGS[missing][0]} of its quantized layer {layer}. "
            "Export it again, or start from the original weights."
        )


def scaled_weight(layer: str, own: Tensors, usage: Usage) -> ReadableTensor:
    """Codes times scales. Their dtypes and shapes say what the format is."""
    is_static = usage.activations == "static"
    require_fields(layer, own, "weight_scale", *["input_scale"] * is_static)
    own = {field: tensor for field, tensor in own.items() if is_static or field != "input_scale"}
    codes, scales = own["weight_codes"], own["weight_scale"]
    if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt keeps the axes that it reduced.
        own["weight_scale"] = reshaped(scales, scales.shape[::2])
    if len(codes.shape) >= 2 and codes.numel:
        shape = (codes.shape[0], codes.numel // codes.shape[0] * 2) if codes.dtype == torch.uint8 else codes.shape
        if weight := _native(layer, own, usage, shape) or _dequantized(own, usage):
            return weight
    raise DqcError(
        f"{layer} in {codes.path} has {codes.dtype} {list(codes.shape)} weights with {scales.dtype} "
        f"{list(scales.shape)} scales. Either a scale is missing, or dqc does not know that layout: start from the "
        "original weights."
    )


def _native(layer: str, own: Tensors, usage: Usage, shape: tuple[int, ...]) -> QuantizedWeight | None:
    codes, scales = own["weight_codes"], own["weight_scale"]
    elements = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3", torch.uint8: "e2m1"}
    element = "e2m1" if usage.is_unpacked_fp4 else elements.get(codes.dtype)
    rank = own["low_rank_down"].numel // torch.Size(shape[1:]).numel() if "low_rank_down" in own else 0
    if element is None or rank > MAX_RANK:
        return None
    for method, weights in _schemes(element, scales.dtype, "weight_scale_2" in own):
        if usage.block_side and weights.block_columns != usage.block_side:
            continue
        inputs = _activations(method, weights, usage)
        spec = QuantSpec(method, weights, inputs, "mul_scale" in own, rank, static_activations="input_scale" in own)
        blanks = empty_fields(spec, shape[0], torch.Size(shape[1:]).numel(), "meta")
        grid = blanks["weight_scale"].shape
        if usage.is_swizzled and scales.dtype.itemsize == 1:
            if (plain := swizzle.unswizzled(scales, *grid)) is None:
                continue
            own = own | {"weight_scale": plain}
        elif scales.shape != grid and not (scales.numel == grid.numel() and scales.shape in ((), (grid[0],))):
            continue
        if own.keys() == blanks.keys():
            fields = {field: _as_field(layer, field, own[field], blank, usage) for field, blank in blanks.items()}
            return QuantizedWeight(codes.path, torch.float32, shape, spec.rotated(usage.rotation), fields)
    return None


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
    if usage.activations == "tensor" and method == "nvfp4":
        return replace(METHODS[method], outer_block=(WHOLE, WHOLE))
    if usage.activations == "tensor":
        return replace(weights, block_rows=WHOLE)
    return replace(METHODS[method], outer_block=weights.outer_block) if method == "mxfp4" else METHODS[method]


def _as_field(layer: str, field: str, stored: ReadableTensor, blank: Tensor, usage: Usage) -> ReadableTensor:
    def pack(values: Tensor) -> Tensor:
        codes = fp4.E2M1.encode(values.to(torch.float32, copy=True))
        if not torch.equal(fp4.E2M1.decode(codes), values.float()):
            raise DqcError(f"{layer}.weight in {stored.path} should hold FP4 values, and does not. Export it again.")
        return codes

    ratio = 2 if usage.is_unpacked_fp4 and field == "weight_codes" else 1
    if stored.numel != ratio * blank.numel():
        raise DqcError(
            f"The {field} of {layer} in {stored.path} is {list(stored.shape)}, which does not fit. Export it again."
        )
    matrix = reshaped(stored, (blank.shape[0], ratio * blank.shape[1]))
    return mapped(matrix, pack if ratio == 2 else lambda values: values.to(blank.dtype), blank.dtype, blank.shape)


def _dequantized(own: Tensors, usage: Usage) -> Dequantized | None:
    """Any other whole-byte values, under float scales that tile them evenly or in blocks of a stated size."""
    codes, scales = own["weight_codes"], own["weight_scale"]
    rows, columns = codes.shape[0], codes.numel // codes.shape[0]
    down = scales.shape[0] if scales.shape else 1
    is_known = codes.dtype != torch.uint8 and scales.dtype.itemsize > 1 and scales.numel and not usage.is_unpacked_fp4
    if not is_known or own.keys() - {"weight_codes", "weight_scale", "input_scale"}:
        return None
    across = scales.numel // down
    if side := usage.block_side:
        height, width, fits = side, side, (down, across) == (-(-rows // side), -(-columns // side))
    else:
        height, width, fits = rows // down, columns // across, rows % down == columns % across == 0
    if not fits or (len(scales.shape) == 1 and down not in (1, rows)):
        return None

    def compute(start: int, stop: int) -> Tensor:
        by_row = scales.whole().float().view(down, across)[torch.arange(start, stop) // height]
        return rotate(codes.rows(start, stop).float() * by_row[:, torch.arange(columns) // width], usage.rotation)

    element = FP8_LABELS.get(codes.dtype, str(codes.dtype).removeprefix("torch."))
    label = f"{element} with {'block scales' if across > 1 or down not in (1, rows) else 'scales'}"
    rounding = roundings.rotated(roundings.scaled(codes.dtype, height, width), usage.rotation)
    values = Computed(codes.path, torch.float32, codes.shape, compute)
    return Dequantized.of(label, values, rounding, usage.activations != "none")


def _reciprocal(scales: ReadableTensor) -> ReadableTensor:
    column = reshaped(scales, (scales.numel, 1))
    return reshaped(
        mapped(column, lambda values: values.float().reciprocal(), torch.float32, column.shape), scales.shape
    )
