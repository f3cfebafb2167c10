"""A dqc checkpoint's tensors, as vLLM-Omni's loader can take them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from dqc.checkpoint.layout import disk_fields
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions
from dqc.checkpoint.manifest import verifying
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.integrations.servers import guard_fold, unfolded_weights
from dqc.integrations.vllm.linear import SMOOTHING_ALIAS, DqcLinearMethod
from dqc.io.text import read_json_object
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.base import freeze
from dqc.layers.folded import folded_tensor_names
from dqc.loading.load_plan import skeleton
from dqc.models.components import ALONE, is_autoencoder
from dqc.rewrites.fold.installing import fold_of

logger = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, Tensor]]


def as_the_server_takes_them(tensors: NamedTensors, source: Any, pipeline: nn.Module | None) -> NamedTensors:
    """Layers that the server did not let dqc build are dequantized. `source` is one of Omni's `ComponentSource`s."""
    if pipeline is None or (checkpoint := _open(source)) is None:
        yield from tensors
        return
    stored = checkpoint.models[ALONE]
    modules = (module for name, module in pipeline.named_modules() if f"{name}.".startswith(source.prefix))
    methods = (getattr(module, "quant_method", None) for module in modules)
    taken = {name for method in methods if isinstance(method, DqcLinearMethod) for name in method.checkpoint_names}
    model = skeleton(stored, stored.dtype)
    layers = quant_layers(model)
    others = {name: layer for name, layer in layers.items() if name not in taken}
    held_back = {source.prefix + key for name, own in others.items() for key in disk_fields(name, own.spec, own.fields)}
    held_back |= {source.prefix + name for name in folded_tensor_names(model)}
    with verifying(stored.files):
        for name, tensor in tensors:
            if name not in held_back:
                owner, _, field = name.rpartition(".")
                yield f"{owner}.{SMOOTHING_ALIAS}" if field == "mul_scale" else name, tensor
        for name, layer in others.items():
            yield source.prefix + layer.weight_name(name), _dequantized(name, layer, stored)
        if fold := fold_of(model):
            guard_fold(pipeline.get_submodule(source.prefix.removesuffix(".")), fold, stored.tensors, "vLLM-Omni")
            for name, weight in unfolded_weights(fold, stored.tensors, stored.dtype).items():
                yield source.prefix + name, weight.whole()
    if others and not is_autoencoder(ALONE, model):  # An autoencoder gets its layers back afterwards.
        logger.warning(
            "vLLM-Omni keeps %d of the %d quantized layers of the %s unquantized, such as %s. They were dequantized, "
            "so they save no memory here.",
            *(len(others), len(layers), source.subfolder or "model", min(others)),
        )


def checkpoints_of(pipeline: nn.Module) -> dict[str, Source]:
    """By component, dqc's among those that go through Omni's loader. It leaves the others to `from_pretrained`."""
    sources = {source.prefix.removesuffix("."): _open(source) for source in getattr(pipeline, "weights_sources", ())}
    return {component: checkpoint for component, checkpoint in sources.items() if checkpoint}


def _open(source: Any) -> Source | None:
    place = {"subfolder": source.subfolder or "", "revision": source.revision}
    path = cached_file(source.model_or_path, MODEL_CONFIG, **place, _raise_exceptions_for_missing_entries=False)
    if not (path and is_quantized_by_dqc(read_json_object(Path(path)))):
        return None
    return Source.open(source.model_or_path, HubOptions(**place))


def _dequantized(name: str, layer: QuantLayer, stored: StoredModel) -> Tensor:
    """`layer` is on `meta`, and holds its tensors only for this."""
    blanks = layer.fields
    for field, blank in blanks.items():
        layer.register_parameter(field, freeze(torch.empty_like(blank, device="cpu")))
    for key, target in disk_fields(name, layer.spec, layer.fields).items():
        target.copy_(stored.tensors[key].read(0, target.numel()).view(target.dtype).view(target.shape))
    weight = layer.dequantize()
    for field, blank in blanks.items():
        layer.register_parameter(field, freeze(blank))
    return weight
