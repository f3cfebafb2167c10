"""Which tool's reader a `quantization_config` calls for, and which tool's writer a `--format` names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dqc.checkpoint.foreign import compressed_tensors, modelopt, omni
from dqc.checkpoint.foreign.export import Layout
from dqc.checkpoint.foreign.export_comfyui import ComfyUI
from dqc.checkpoint.foreign.layers import LayerReader, quantized_layers, scaled_weight
from dqc.checkpoint.foreign.weights import Tensors
from dqc.errors import DqcError, suggest
from dqc.planning.recipe import Recipe

LAYOUTS: dict[str, type[Layout]] = {
    layout.name: layout for layout in (ComfyUI, omni.Omni, modelopt.ModelOpt, compressed_tensors.CompressedTensors)
}


def layer_reader(config: Any, tensors: Tensors, path: Path) -> LayerReader:
    """`config` is the quantization_config in the file `path`."""
    try:
        method = str(config.get("quant_method") or config.get("producer", {}).get("name")).lower()
        if method in omni.OMNI_METHODS:
            usage_of = omni.usages(method, config)
        elif method.startswith("modelopt"):
            usage_of = modelopt.usages(config, tensors, path)
        elif method.replace("_", "-") == "compressed-tensors":
            usage_of = compressed_tensors.usages(config, path)
        else:
            raise DqcError(f"{path} was quantized by another tool ({method}). Start from the original weights.")
        usages = {layer: usage_of(layer) for layer in quantized_layers(tensors)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DqcError(f"The quantization_config in {path} is damaged ({error!r}). Download it again.") from error
    if not usages:
        raise DqcError(f"{path} says that its model is quantized, but there is no quantized layer. Export it again.")
    return lambda layer, own: scaled_weight(layer, own, usages[layer])


def layout_named(name: str, recipe: Recipe) -> Layout | None:
    """None for dqc's own."""
    word, known = name.strip().lower().replace("_", "-"), ("dqc", *LAYOUTS)
    if word not in known:
        raise DqcError(f"dqc cannot write the format {name!r}.{suggest(word, known)} It writes: {', '.join(known)}.")
    return None if word == "dqc" else LAYOUTS[word](recipe)
