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
        reader = _reader_for(config, tensors, path)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DqcError(f"The quantization_config in {path} is damaged ({error!r}). Export the model again.") from error
    if not quantized_layers(tensors):
        raise DqcError(f"{path} says that its model is quantized, but there is no quantized layer. Export it again.")
    return reader


def _reader_for(config: Any, tensors: Tensors, path: Path) -> LayerReader:
    method = str(config.get("quant_method") or config.get("producer", {}).get("name")).lower()
    if method.startswith("modelopt"):
        return modelopt.layer_reader(config, tensors, path)
    if method in omni.OMNI_METHODS:
        usage_of = omni.usages(method, config)
    elif method.replace("_", "-") == "compressed-tensors":
        usage_of = compressed_tensors.usages(config, path)
    else:
        raise DqcError(f"{path} was quantized by another tool ({method}). Start from the original weights.")
    usages = {layer: usage_of(layer) for layer in quantized_layers(tensors)}
    return lambda layer, own: scaled_weight(layer, own, usages[layer])


def layout_named(name: str, recipe: Recipe) -> Layout | None:
    """None for dqc's own."""
    word, known = name.strip().lower().replace("_", "-"), ("dqc", *LAYOUTS)
    if word not in known:
        raise DqcError(f"dqc cannot write the format {name!r}.{suggest(word, known)} It writes: {', '.join(known)}.")
    return None if word == "dqc" else LAYOUTS[word](recipe)
