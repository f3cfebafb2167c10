"""Read the `quantization_config` of vLLM-Omni, ModelOpt and compressed-tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dqc.checkpoint.foreign.layers import LayerReader, Usage, quantized_layers, scaled_weight
from dqc.checkpoint.foreign.modelopt import has_swizzled_scales
from dqc.checkpoint.foreign.weights import Tensors
from dqc.errors import DqcError

OMNI_METHODS = ("int8", "fp8", "mxfp8", "mxfp4", "mxfp4_dualscale")
MODELOPT_ALGORITHMS = {
    "FP8": "static",
    "FP8_PER_CHANNEL_PER_TOKEN": "dynamic",
    "NVFP4": "static",
    "W4A16_NVFP4": "none",
    "MXFP8": "dynamic",
}
COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "mxfp8", "mxfp4-pack", "nvfp4-pack")),
    "mixed-precision",
)


def layer_reader(config: Any, tensors: Tensors, path: Path) -> LayerReader:
    """`config` is the quantization_config in the file `path`."""
    try:
        method = str(config.get("quant_method") or config.get("producer", {}).get("name")).lower()
        if method in OMNI_METHODS:
            usage_of = _omni(method, config)
        elif method.startswith("modelopt"):
            usage_of = _modelopt(config, tensors, path)
        elif method.replace("_", "-") == "compressed-tensors":
            usage_of = _compressed_tensors(config, path)
        else:
            raise DqcError(f"{path} was quantized by another tool ({method}). Start from the original weights.")
        usages = {layer: usage_of(layer) for layer in quantized_layers(tensors)}
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise DqcError(f"The quantization_config in {path} is damaged ({error!r}). Download it again.") from error
    if not usages:
        raise DqcError(f"{path} says that its model is quantized, but there is no quantized layer. Export it again.")
    return lambda layer, own: scaled_weight(layer, own, usages[layer])


def _omni(method: str, config: Mapping[str, Any]) -> Callable[[str], Usage]:
    activations = "static" if config.get("activation_scheme") == "static" else "dynamic"
    return lambda layer: Usage(activations, is_unpacked_fp4=method.startswith("mxfp4"))


def _modelopt(config: Mapping[str, Any], tensors: Tensors, path: Path) -> Callable[[str], Usage]:
    settings, is_swizzled = config.get("quantization", config), has_swizzled_scales(tensors)

    def usage_of(layer: str) -> Usage:
        algorithm = str(settings.get("quant_algo")).upper()
        if algorithm == "MIXED_PRECISION":
            algorithm = str(settings["quantized_layers"][layer]["quant_algo"]).upper()
        if algorithm not in MODELOPT_ALGORITHMS:
            raise DqcError(f"{path} has ModelOpt's {algorithm}, and dqc reads only: {', '.join(MODELOPT_ALGORITHMS)}.")
        return Usage(MODELOPT_ALGORITHMS[algorithm], is_swizzled=is_swizzled)

    return usage_of


def _compressed_tensors(config: Mapping[str, Any], path: Path) -> Callable[[str], Usage]:
    groups = list(config["config_groups"].values())
    arguments = [group[side] for group in groups for side in ("weights", "input_activations") if group.get(side)]
    formats = {config["format"], *(group.get("format") or config["format"] for group in groups)}
    obstacles = {
        f"the format {min(formats - set(COMPRESSED_FORMATS), default='')}": not formats <= set(COMPRESSED_FORMATS),
        "transforms": bool(config.get("transform_config")),
        "zero points": any(not own.get("symmetric", True) for own in arguments),
        "integers of other than 8 bits": any(own["type"] == "int" and own["num_bits"] != 8 for own in arguments),
        "activations of another kind than the weights": any(
            (inputs := group.get("input_activations"))
            and any(inputs[key] != group["weights"][key] for key in ("type", "num_bits"))
            for group in groups
        ),
    }
    if found := [words for words, applies in obstacles.items() if applies]:
        raise DqcError(f"{path} uses {found[0]}, which dqc cannot read. Start from the original weights.")

    def usage_of(layer: str) -> Usage:
        def closeness(target: str) -> int:
            is_pattern = target.startswith("re:") and re.match(target[3:], layer) is not None
            return 3 if target == layer else 2 if is_pattern else int(target == "Linear")

        inputs = max(groups, key=lambda group: max(map(closeness, group["targets"]), default=0)).get(
            "input_activations"
        )
        if not inputs:
            return Usage("none")
        if inputs.get("dynamic") is not True:
            return Usage("static")
        return Usage("tensor" if inputs.get("strategy") == "tensor" else "dynamic")

    return usage_of
