"""From a checkpoint or a file to the tensors that ComfyUI builds its model from."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc.backends import parse_pin
from dqc.checkpoint.configs import config_of
from dqc.checkpoint.file_parts import FileParts, is_single_file
from dqc.checkpoint.foreign.comfy_models import DENOISERS, LTX2, TIME_TABLE, comfy_tensors, extra_tensors, header_of
from dqc.checkpoint.foreign.model import decode
from dqc.checkpoint.location import MODEL_CONFIG, HubOptions
from dqc.checkpoint.maker_names import Rows, family_of, matches
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.integrations.comfyui.configs import config_from_shapes
from dqc.integrations.comfyui.packed import PackedWeight, pack
from dqc.integrations.servers import require_servable
from dqc.io.text import json_text
from dqc.layers import QuantLinear, quant_layers
from dqc.layers.folded import folded_layers
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import fill, ready_to_stream
from dqc.models import classes
from dqc.models.components import Kind, kind_by_name
from dqc.models.time_table import has_time_table
from dqc.planning import convert
from dqc.planning.recipe import Recipe
from dqc.rewrites.fold.installing import fold_of
from dqc.rewrites.fold.record import Fold
from dqc.speedups import States, states_of

logger = logging.getLogger(__name__)
# LTX-2's model in ComfyUI holds a second component of diffusers' pipeline too.
FAMILIES = {class_name: family for class_name, family in DENOISERS.items() if class_name != LTX2}
USUAL_COMPONENT = "transformer"
PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")


@dataclass(frozen=True)
class Denoiser:
    # By the original checkpoint's names. A packed weight is here too, as its shape alone.
    tensors: dict[str, Tensor]
    header: dict[str, str]
    # By layer.
    packed: dict[str, PackedWeight]
    # diffusers' model, unquantized and on `meta`, and its name in a pipeline. Recipes and states use their names.
    skeleton: nn.Module
    component: str
    speedups: States
    wide_steps: tuple[int, ...]
    fold: Fold | None
    tuned_for: dict[str, Any] | None


def find_models(folders: Iterable[str]) -> dict[str, Path]:
    """Single files, lone models' folders and pipelines' denoisers, by their paths within these folders."""
    found: dict[str, Path] = {}
    for root in folders:
        for place, subfolders, files in os.walk(root, followlinks=True):
            folder = Path(place)
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            if any(name in files for name in PIPELINE_INDEXES):
                subfolders[:] = [name for name in subfolders if kind_by_name(name) is Kind.DENOISER]
            shards = [name for name in files if name.startswith("diffusion_pytorch_model") and MODEL_CONFIG in files]
            paths = [folder / name for name in files if name not in shards and is_single_file(name)]
            for path in [folder, *paths] if shards else paths:
                found.setdefault(path.relative_to(root).as_posix(), path)
    return dict(sorted(found.items()))


def load_denoiser(path: Path, recipe: Recipe | None, device: torch.device, config: str = "") -> Denoiser:
    """It is quantized on `device`, and kept on the CPU. `config` is as for `dqc.load`."""
    if recipe:
        require_servable(recipe)
    component = path.name if kind_by_name(path.name) is Kind.DENOISER else USUAL_COMPONENT
    with tempfile.TemporaryDirectory() as scratch:
        source = _denoiser_alone(open_source(path, _options(path, config, Path(scratch))), component)
        load_plan = ready_to_stream(LoadPlan.of(source, recipe), device)
        stream = load_plan.stream(component)
        convert.choose_backends(stream.model, parse_pin(None), device)
        with load_plan.verifying([component]):
            model = fill(component, stream, device, round_first=True, home=torch.device("cpu"))
        tuned_for = (load_plan.provenance.recipe or {}).get("tuned_for")
    return _taken_apart(model, component, source.dtype, tuned_for)


def _options(path: Path, config: str, scratch: Path) -> HubOptions:
    if config or not path.is_file():
        return HubOptions(config=config or None)
    weights = decode(FileParts.read(path).left[0].tensors, {}, path)  # The largest part is the denoiser.
    if (known := config_from_shapes({name: weight.shape for name, weight in weights.items()})) is None:
        return HubOptions()
    (scratch / MODEL_CONFIG).write_text(json_text(known))
    return HubOptions(config=scratch)


def _denoiser_alone(source: Source, component: str) -> Source:
    """Under its name in a pipeline, which a tuned recipe's patterns begin with."""
    stored = source.models[(source.denoisers or list(source.models))[0]]
    if stored.model_class.__name__ not in FAMILIES:
        raise DqcError(
            f"dqc's loader opens {', '.join(dict.fromkeys(FAMILIES.values()))} for ComfyUI, and {stored.origin.name} "
            f"is a {stored.model_class.__name__}. Use ComfyUI's own loader, after which dqc's speed-ups still apply."
        )
    return replace(source, pipeline_index=None, models={component: stored})


def _taken_apart(model: nn.Module, component: str, dtype: torch.dtype, tuned_for: dict[str, Any] | None) -> Denoiser:
    """The model loses each layer's storage as that is packed, so that no weight is held twice."""
    skeleton = classes.build_on_meta(type(model), config_of(model))
    speedups, quantized = states_of(model), quant_layers(model)
    wide_steps = next((layer.spec.wide_steps for layer in quantized.values() if layer.spec.wide_steps), ())
    linears = {name: layer for name, layer in quantized.items() if isinstance(layer, QuantLinear)}
    to_pack = {f"{name}.weight" for name in (*linears, *folded_layers(model))}
    names = skeleton.state_dict().keys()
    plain = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    if others := {name: layer for name, layer in quantized.items() if name not in linears}:
        logger.warning("ComfyUI runs %d quantized layers dequantized, such as %s.", len(others), min(others))
        plain |= {layer.weight_name(name): layer.dequantize() for name, layer in others.items()}

    tensors, packed = extra_tensors(model), {}
    for name, parts in comfy_tensors(skeleton).items():
        if to_pack.isdisjoint(part.name for part in parts):
            tensors[name] = _stacked(name, parts, plain, type(model))
            continue
        layers: dict[str, Any] = {part.name: model.get_submodule(part.name.removesuffix(".weight")) for part in parts}
        packed[name.removesuffix(".weight")] = weight = pack(parts, layers)
        tensors[name] = torch.zeros((), dtype=dtype).expand(weight.packing.shape)
        for layer in layers.values():
            layer.to("meta")
    if has_time_table(model):
        tensors = _as_pruned(tensors)
    header, fold = header_of(model), fold_of(model)
    return Denoiser(tensors, header, packed, skeleton, component, speedups, wide_steps, fold, tuned_for)


def _stacked(name: str, parts: Sequence[Rows], plain: Mapping[str, Tensor], model_class: type) -> Tensor:
    if len(parts) > 1:
        return torch.cat([plain[part.name][part.start : part.stop] for part in parts])
    family = family_of(model_class)
    return plain[parts[0].name].flatten() if family and matches(family.flattened, name) else plain[parts[0].name]


def _as_pruned(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`TimeTable` gives each coordinate beside its negative, and ComfyUI gives it once."""
    narrowed = {name: weight.chunk(2, 1)[0] for name, weight in tensors.items() if "adaln_proj.linear.weight" in name}
    return {name.replace("time_embedder.table", TIME_TABLE): tensor for name, tensor in tensors.items()} | narrowed
