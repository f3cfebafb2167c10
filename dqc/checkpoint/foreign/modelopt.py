"""ModelOpt's layout, read and written.

It may swizzle NVFP4 scales with no word in the config, and they keep their shape if that is a multiple of 128×4. So
the values decide. A `quantization_config` in the file's header is only a hint: ModelOpt also writes one when it merely
pads the weights, and saving the file again drops it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dqc.checkpoint.foreign import omni_names, swizzle
from dqc.checkpoint.foreign.export import Inputs, LayerKind
from dqc.checkpoint.foreign.layers import QUANTIZER_RANGE, Usage, quantized_layers
from dqc.checkpoint.foreign.omni import ReadByOmni, only_kind, unquantized_names
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, read_metadata
from dqc.errors import DqcError
from dqc.layers import quant_layers
from dqc.models.classes import CONFIG_KEY
from dqc.quant_methods import METHODS, QuantSpec, fp4

BLOCK = METHODS["nvfp4"].block_columns
STATE_FILE = "modelopt_state.pth"
SAMPLED_LAYERS = 16
# In standard deviations of what unrelated scales and codes would give.
CLEAR_EVIDENCE = 5.0
MODELOPT_ALGORITHMS = {
    "FP8": "static",
    "FP8_PER_CHANNEL_PER_TOKEN": "dynamic",
    "NVFP4": "static",
    "W4A16_NVFP4": "none",
    "MXFP8": "dynamic",
}


def usages(config: Mapping[str, Any], tensors: Tensors, path: Path) -> Callable[[str], Usage]:
    settings, is_swizzled = config.get("quantization", config), _has_swizzled_scales(tensors)

    def usage_of(layer: str) -> Usage:
        algorithm = str(settings.get("quant_algo")).upper()
        if algorithm == "MIXED_PRECISION":
            algorithm = str(settings["quantized_layers"][layer]["quant_algo"]).upper()
        if algorithm not in MODELOPT_ALGORITHMS:
            raise DqcError(f"{path} has ModelOpt's {algorithm}, and dqc reads only: {', '.join(MODELOPT_ALGORITHMS)}.")
        return Usage(MODELOPT_ALGORITHMS[algorithm], is_swizzled=is_swizzled)

    return usage_of


def require_real_quantization(tensors: Tensors, origin: Path) -> None:
    """ModelOpt's `save_pretrained` keeps the unquantized weights, and what it needs to round them at each call."""
    is_simulated = (origin / STATE_FILE).is_file() or any(name.endswith(QUANTIZER_RANGE) for name in tensors)
    if is_simulated and not quantized_layers(tensors):
        raise DqcError(
            f"{origin} holds unquantized weights that ModelOpt quantizes as it runs, so dqc would take it for the "
            "original. Write it with ModelOpt's export_hf_checkpoint, or name the original model."
        )


def _has_swizzled_scales(tensors: Tensors) -> bool:
    layers = [
        (own["weight_codes"], own["weight_scale"])
        for own in quantized_layers(tensors).values()
        if {"weight_codes", "weight_scale", "weight_scale_2"} <= own.keys()
        and _is_packed_matrix(own["weight_codes"])
        and own["weight_scale"].dtype.itemsize == 1
    ]
    for codes, scales in layers:
        plain = codes.shape[0], codes.shape[1] * 2 // BLOCK
        if scales.shape != plain or swizzle.swizzled_shape(*plain) != plain:
            return scales.shape == swizzle.swizzled_shape(*plain)
    # A file that is still on the hub is only being planned, and both answers give one plan.
    if not layers or not (path := layers[0][1].path).exists():
        return False
    sample = layers[:: -(-len(layers) // SAMPLED_LAYERS)]
    evidence = sum(_evidence_of_swizzling(*layer) for layer in sample) / len(sample) ** 0.5
    if abs(evidence) < CLEAR_EVIDENCE and CONFIG_KEY in read_metadata(path):
        raise DqcError(
            f"The header of {path} suggests swizzled NVFP4 scales, and their values do not tell. Export it again "
            "without ModelOpt's enable_swizzle_layout and padding."
        )
    return evidence >= CLEAR_EVIDENCE


def _is_packed_matrix(codes: ReadableTensor) -> bool:
    return codes.dtype == torch.uint8 and len(codes.shape) == 2 and codes.numel > 0 and codes.shape[1] * 2 % BLOCK == 0


def _evidence_of_swizzling(codes: ReadableTensor, scales: ReadableTensor) -> float:
    """A block with an outlier has a large scale and otherwise small codes, so in the true order the two oppose."""
    sizes = fp4.E2M1.decode(codes.rows(0, swizzle.TILE_ROWS)).abs().view(swizzle.TILE_ROWS, -1, BLOCK).mean(2)
    stored = scales.rows(0, swizzle.TILE_ROWS)

    def agreement(candidate: Tensor) -> float:
        logs = candidate.float().clamp_min(2.0**-9).log()
        logs = logs - logs.mean(0) - logs.mean(1, keepdim=True)  # Whole rows and columns differ in size, too.
        return float(torch.stack([logs.flatten(), sizes.flatten()]).corrcoef()[0, 1].nan_to_num())

    return (agreement(stored) - agreement(swizzle.unswizzle(stored))) * (sizes.numel() / 2) ** 0.5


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
