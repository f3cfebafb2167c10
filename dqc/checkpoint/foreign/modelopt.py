"""ModelOpt's layout, read and written.

It may pad and swizzle NVFP4 scales with no word in the config. A `quantization_config` in the file's header is only a
hint of swizzling: ModelOpt also writes one when it merely pads, and saving the file again drops it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from dqc.checkpoint.foreign import nvfp4_scales, omni_names
from dqc.checkpoint.foreign.export import Inputs, LayerKind
from dqc.checkpoint.foreign.layers import QUANTIZER_RANGE, LayerReader, Usage, quantized_layers, scaled_weight
from dqc.checkpoint.foreign.omni import ReadByOmni, only_kind, unquantized_names
from dqc.checkpoint.foreign.weights import Dequantized, Tensors
from dqc.checkpoint.lazy_tensors import mapped
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, read_metadata
from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.models.classes import CONFIG_KEY
from dqc.quant_methods import QuantSpec

STATE_FILE = "modelopt_state.pth"
BLOCK_FP8, USUAL_BLOCK = "FP8_PB_WO", 128
# FP4 weights with FP8 activations, which no method of dqc's pairs.
W4A8 = "W4A8_MXFP4_FP8"
MODELOPT_ALGORITHMS = {
    "FP8": Usage("static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Usage("dynamic"),
    BLOCK_FP8: Usage("none"),
    "W8A8_SQ_PER_CHANNEL": Usage("static"),
    "W8A16": Usage("none"),
    "MXFP8": Usage("dynamic"),
    "MXFP4": Usage("dynamic"),
    "W4A16_MXFP4": Usage("none"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD"), Usage("static")),
    "W4A16_NVFP4": Usage("none"),
    W4A8: Usage("none"),
}


def layer_reader(config: Mapping[str, Any], tensors: Tensors, path: Path) -> LayerReader:
    layers, settings = quantized_layers(tensors), config.get("quantization", config)
    is_mixed = str(settings.get("quant_algo")).upper() == "MIXED_PRECISION"
    by_layer = {
        layer: _algorithm(settings["quantized_layers"][layer] if is_mixed else settings, path) for layer in layers
    }
    is_swizzled = _has_swizzled_scales(list(layers.values()))

    def read(layer: str, fields: Tensors) -> ReadableTensor:
        algorithm, usage = by_layer[layer]
        if nvfp4_scales.is_nvfp4_matrix(fields):
            fields = _with_plain_scales(layer, fields, is_swizzled)
        weight = scaled_weight(layer, _with_smoothed_low_rank(fields), usage)
        return Dequantized.of(algorithm, weight, None, host_rounds_inputs=True) if algorithm == W4A8 else weight

    return read


def require_real_quantization(tensors: Tensors, origin: Path) -> None:
    """ModelOpt's `save_pretrained` keeps the unquantized weights, and what it needs to round them at each call."""
    is_simulated = (origin / STATE_FILE).is_file() or any(name.endswith(QUANTIZER_RANGE) for name in tensors)
    if is_simulated and not quantized_layers(tensors):
        raise DqcError(
            f"{origin} holds unquantized weights that ModelOpt quantizes as it runs, so dqc would take it for the "
            "original. Write it with ModelOpt's export_hf_checkpoint, or name the original model."
        )


def _algorithm(settings: Mapping[str, Any], path: Path) -> tuple[str, Usage]:
    name = str(settings.get("quant_algo")).upper()
    if name not in MODELOPT_ALGORITHMS:
        raise DqcError(
            f"{path} has ModelOpt's {name}, and dqc reads only: {', '.join(MODELOPT_ALGORITHMS)}. Start from the "
            "original weights."
        )
    if name != BLOCK_FP8:
        return name, MODELOPT_ALGORITHMS[name]
    side = settings.get("group_size") or USUAL_BLOCK
    if type(side) is not int or not 0 < side < 1 << 16:
        raise ValueError(f"its group_size is {side!r:.20}")
    return name, replace(MODELOPT_ALGORITHMS[name], block_side=side)


def _has_swizzled_scales(layers: list[Tensors]) -> bool:
    if (is_swizzled := nvfp4_scales.are_swizzled(layers)) is not None:
        return is_swizzled
    path = next(filter(nvfp4_scales.is_nvfp4_matrix, layers))["weight_scale"].path
    if CONFIG_KEY in read_metadata(path):
        raise DqcError(
            f"The header of {path} suggests swizzled NVFP4 scales, and their values do not tell. Export it again "
            "without ModelOpt's enable_swizzle_layout and padding."
        )
    return False


def _with_plain_scales(layer: str, fields: Tensors, is_swizzled: bool) -> Tensors:
    codes, scales = fields["weight_codes"], fields["weight_scale"]
    if (plain := nvfp4_scales.plain_scales(codes, scales, is_swizzled)) is None:
        raise DqcError(
            f"{layer} in {codes.path} has NVFP4 codes {list(codes.shape)} with scales {list(scales.shape)}, and dqc "
            "does not know that layout. Export it again in blocks of 16, or start from the original weights."
        )
    return fields | {"weight_scale": plain}


def _with_smoothed_low_rank(fields: Tensors) -> Tensors:
    """ModelOpt's SVDQuant branch reads the smoothed input, and dqc's reads the input itself."""
    down, smoothing = fields.get("low_rank_down"), fields.get("mul_scale")
    if down is None or smoothing is None or down.shape[1:] != (smoothing.numel,):
        return fields
    smoothed = mapped(down, lambda rows: rows.float() * smoothing.whole().float().flatten(), torch.float32, down.shape)
    return fields | {"low_rank_down": smoothed}


class ModelOpt(ReadByOmni):
    name = "modelopt"
    ALGORITHMS: ClassVar = {
        LayerKind("fp8"): "FP8_PER_CHANNEL_PER_TOKEN",
        LayerKind("fp8", Inputs.STATIC, "tensor"): "FP8",
        LayerKind("nvfp4", Inputs.STATIC): "NVFP4",
        LayerKind("nvfp4", Inputs.UNQUANTIZED): "W4A16_NVFP4",
    }
    kinds = tuple(ALGORITHMS)
    VLLM_METHODS: ClassVar = {"NVFP4": "modelopt_fp4", "MIXED_PRECISION": "modelopt_mixed"}

    def config(self, model: nn.Module) -> dict[str, Any]:
        kind = only_kind(model)
        aliases = [alias for name in quant_layers(model) for alias in omni_names.server_names(name)]
        ignore = [_ignore_entry(name, aliases) for name in unquantized_names(model)]
        config: dict[str, Any] = {"quant_algo": self.ALGORITHMS[kind]} | (
            {"group_size": 16} if kind.method == "nvfp4" else {}
        )
        if kind.inputs is Inputs.UNQUANTIZED:  # vLLM-Omni knows this algorithm only as one of a mix.
            config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": dict.fromkeys(aliases, config)}
        # Omni's Wan pipeline insists on vLLM's own name for the method. Its other pipelines derive that.
        is_wan = type(model).__name__.startswith("Wan")
        method = self.VLLM_METHODS.get(config["quant_algo"], "modelopt") if is_wan else "modelopt"
        return {"quant_method": method, **config, "ignore": ignore}

    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        is_by_channel = field == "weight_scale" and LayerKind.of(spec) == LayerKind("fp8")
        # SGLang concatenates the scales of the layers that it fuses, so each needs a dimension.
        yield piece._replace(values=piece.values.flatten()) if is_by_channel or piece.values.ndim == 0 else piece


def _ignore_entry(name: str, quantized: list[str]) -> str:
    """vLLM also skips any layer whose name merely contains an entry. With a wildcard, an entry matches whole names.

    `*` is the only wildcard that SGLang knows.
    """
    if not any(name in other for other in quantized):
        return name
    for cut in range(1, len(name) + 1):
        entry = f"{name[:cut]}*{name[cut:]}"
        if not any(fnmatchcase(other, entry) for other in quantized):
            return entry
    raise DqcError(
        f"The format modelopt cannot tell {name} from the quantized layers. Include it, or ignore those too."
    )
