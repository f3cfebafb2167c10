"""Write a live pipeline or model as a checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.checkpoint.components import write_pipeline_index
from dqc.checkpoint.configs import config_of
from dqc.checkpoint.layout import (
    COMPUTE_DTYPES,
    DTYPES_KEY,
    TRANSFORMERS_VARIANT,
    QuantizationConfig,
    dtype_name,
    weight_file_names,
)
from dqc.checkpoint.location import GENERATION_CONFIG, MODEL_CONFIG
from dqc.checkpoint.manifest import MANIFEST, Manifest, folder_with_manifest, refuse_changed, unchanged
from dqc.checkpoint.model_files import ModelWriter
from dqc.checkpoint.new_checkpoint import new_checkpoint, seal
from dqc.checkpoint.provenance import provenance_of_live
from dqc.errors import DqcError
from dqc.io.publish import publish_files
from dqc.layers import quant_layers
from dqc.layers.folded import BASIS, folded_layers
from dqc.layers.weight_pieces import require_finite
from dqc.models import classes
from dqc.models.components import ALONE, is_denoiser, qualified
from dqc.models.groups import stored_models_of
from dqc.models.inventory import weight_bytes
from dqc.models.request import Request


def save_checkpoint(pipe_or_module: Any, out: Path, force: bool, shard_bytes: int) -> None:
    models = stored_models_of(pipe_or_module)
    ours = {name: m for name, m in models.items() if is_denoiser(name, m) or QuantizationConfig.of(m)}
    with Request():  # Updates wait.
        for name, model in models.items():
            _require_rebuildable(name or "The model", model, compare_tensors=name in ours)
            _require_finite(name, model)
        size = sum(map(weight_bytes, models.values()))
        with new_checkpoint(out, size, provenance_of_live(pipe_or_module), force) as staging:
            staging.discard()
            for name, model in ours.items():
                ModelWriter(staging.folder / name, shard_bytes).write(model)
            if ALONE not in models:
                _save_the_rest(pipe_or_module, ours, staging.folder)


def save_as_pretrained(model: nn.Module, folder: Path, shard_bytes: int) -> None:
    """As `save_pretrained` does, into a folder that may hold other things. It replaces only a model that dqc wrote."""
    _require_rebuildable("The model", model, compare_tensors=True)
    earlier = partial(_earlier_model, folder, classes.library_of(type(model)))
    with Request(), publish_files(folder / MODEL_CONFIG, earlier, is_index=True) as staging:
        _require_finite(ALONE, model)
        ModelWriter(staging.folder, shard_bytes).write(model)
        seal(staging, provenance_of_live(model))


def _save_the_rest(pipe: Any, written: Collection[str], folder: Path) -> None:
    models = stored_models_of(pipe)
    listed: dict[str, Any] = {name: part for name, part in pipe.components.items() if name in pipe.config}
    members: dict[str, Any] = {name: m for name, m in models.items() if name in listed or name not in pipe.components}
    for name, component in (listed | members).items():
        if component is not None and name not in written:
            component.save_pretrained(folder / name)
    dtypes = {name: dtype_name(dtype) for name, model in models.items() if (dtype := _compute_dtype(model))}
    pipe.save_config(folder)
    write_pipeline_index(folder, pipe.load_config(folder) | {DTYPES_KEY: dtypes})


def _compute_dtype(model: nn.Module) -> torch.dtype | None:
    dtype = quantization.dtype if (quantization := QuantizationConfig.of(model)) else getattr(model, "dtype", None)
    return dtype if dtype in COMPUTE_DTYPES.values() else None


def _earlier_model(folder: Path, library: str) -> list[str]:
    single, index = weight_file_names(library, TRANSFORMERS_VARIANT if library == "transformers" else None)
    shards = folder.glob(f"{Path(single).stem}-*-of-*.safetensors")
    names, intact = [MODEL_CONFIG, GENERATION_CONFIG, index, single, *(path.name for path in shards)], set()
    if top := folder_with_manifest(folder):
        prefix, listed = "" if top == folder else f"{folder.absolute().name}/", Manifest.read(top).xxh3_128
        intact = unchanged(folder, {name: listed[prefix + name] for name in names if prefix + name in listed})
    refuse_changed(folder, names, intact)
    return [MANIFEST, *names]


def _require_finite(component: str, model: nn.Module) -> None:
    """No checkpoint that holds NaN could be loaded. Another library's quantized tensors cannot be checked."""
    for name, parameter in model.named_parameters():
        if type(parameter.data) is Tensor and parameter.dtype in COMPUTE_DTYPES.values():
            require_finite(qualified(component, name), parameter.data)


def _require_rebuildable(label: str, model: nn.Module, compare_tensors: bool) -> None:
    if any(parameter.is_meta for parameter in model.parameters()) or _offloads_to_disk(model):
        raise DqcError(f"{label} is offloaded, so its weights are not at hand. Save it before offloading.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise DqcError(f"{label} has LoRA adapters, which a checkpoint does not hold. Call unload_lora_weights().")
    if not compare_tensors:
        return
    config = config_of(model)
    fresh = classes.build_on_meta(classes.find_class(classes.library_of(type(model)), type(model).__name__), config)
    layers = quant_layers(model) | folded_layers(model)
    fields = {f"{name}.{field}" for name, layer in layers.items() for field in layer.fields}
    ours = model.state_dict(keep_vars=True).keys() - fields - {BASIS}
    weights = {layer.weight_name(name) for name, layer in layers.items()}
    if odd := sorted((ours | weights) ^ fresh.state_dict().keys()):
        raise DqcError(
            f"{label} differs from what its config builds (at {odd[0]}), so it could not be loaded again. "
            "Save it before changing its structure, as fuse_qkv_projections() does."
        )


def _offloads_to_disk(model: nn.Module) -> bool:
    """Group offloading to disk leaves uninitialized memory in the parameters' place."""
    hooks = (
        hook for m in model.modules() for hook in getattr(getattr(m, "_diffusers_hook", None), "hooks", {}).values()
    )
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks)
