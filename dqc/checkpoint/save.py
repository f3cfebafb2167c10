"""Write a live pipeline or model as a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from dqc.checkpoint.components import write_pipeline_index
from dqc.checkpoint.configs import config_of, without_origin
from dqc.checkpoint.layout import TRANSFORMERS_VARIANT, QuantizationConfig, weight_file_names
from dqc.checkpoint.location import GENERATION_CONFIG, MODEL_CONFIG
from dqc.checkpoint.manifest import MANIFEST
from dqc.checkpoint.model_files import ModelWriter
from dqc.checkpoint.new_checkpoint import new_checkpoint, seal
from dqc.checkpoint.provenance import provenance_of_live
from dqc.errors import DqcError
from dqc.io.publish import publish_files
from dqc.io.text import json_text, read_json_object
from dqc.layers import quant_layers
from dqc.models import classes
from dqc.models.components import ALONE, is_denoiser, models_of
from dqc.models.inventory import weight_bytes


def save_checkpoint(pipe_or_module: Any, out: Path, force: bool, shard_bytes: int) -> None:
    models = models_of(pipe_or_module)
    ours = {name: m for name, m in models.items() if is_denoiser(name, m) or QuantizationConfig.of(m)}
    for name, model in models.items():
        _require_rebuildable(name or "The model", model, compare_tensors=name in ours)
    size = sum(map(weight_bytes, models.values()))
    with new_checkpoint(out, size, provenance_of_live(pipe_or_module), force) as staging:
        staging.discard()
        for name, model in ours.items():
            ModelWriter(staging.folder / name, shard_bytes).write(model)
        if ALONE not in models:
            for name, component in pipe_or_module.components.items():
                if component is not None and name not in ours and name in pipe_or_module.config:
                    component.save_pretrained(staging.folder / name)
                    _drop_local_paths(staging.folder / name)
            pipe_or_module.save_config(staging.folder)
            write_pipeline_index(staging.folder, pipe_or_module.load_config(staging.folder))


def save_as_pretrained(model: nn.Module, folder: Path, shard_bytes: int) -> None:
    """As `save_pretrained` does: into a folder that may hold other things, replacing an earlier model's files."""
    _require_rebuildable("The model", model, compare_tensors=True)
    library = classes.library_of(type(model))
    single, index = weight_file_names(library, TRANSFORMERS_VARIANT if library == "transformers" else None)

    def earlier() -> list[str]:
        shards = folder.glob(f"{Path(single).stem}-*-of-*.safetensors")
        return [MODEL_CONFIG, GENERATION_CONFIG, MANIFEST, index, single, *(path.name for path in shards)]

    with publish_files(folder / MODEL_CONFIG, earlier, is_index=True) as staging:
        ModelWriter(staging.folder, shard_bytes).write(model)
        seal(staging, provenance_of_live(model))


def _drop_local_paths(component_folder: Path) -> None:
    """diffusers and transformers note in a config where they loaded it from."""
    for path in component_folder.rglob("*config.json"):
        config = read_json_object(path)
        if (cleaned := without_origin(config)) != config:
            path.write_text(json_text(cleaned, allow_nan=True))


def _require_rebuildable(label: str, model: nn.Module, compare_tensors: bool) -> None:
    if any(parameter.is_meta for parameter in model.parameters()) or _offloads_to_disk(model):
        raise DqcError(f"{label} is offloaded, so its weights are not at hand. Save it before offloading.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise DqcError(f"{label} has LoRA adapters, which a checkpoint does not hold. Call unload_lora_weights().")
    if not compare_tensors:
        return
    config = config_of(model)
    fresh = classes.build_on_meta(classes.find_class(classes.library_of(type(model)), type(model).__name__), config)
    layers = quant_layers(model)
    ours = model.state_dict().keys() - {f"{name}.{field}" for name, layer in layers.items() for field in layer.fields}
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
