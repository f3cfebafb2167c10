"""From a blueprint to a live pipeline or model."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import nn

from dqc import convert, progress, structure
from dqc.checkpoint import classes
from dqc.checkpoint.blueprint import Blueprint
from dqc.checkpoint.layout import disk_tensors, tied_names
from dqc.checkpoint.stream import Stream
from dqc.errors import DqcError, first_line


def load_blueprint(blueprint: Blueprint, device: torch.device, pin: tuple[str, ...], round_first: bool = True) -> Any:
    with torch.inference_mode(False):  # Tensors made in that mode can never be updated outside it.
        for stream in blueprint.streams.values():
            convert.prepare(stream.model, pin, device)  # First, so that its trials do not add to the peak.
        models = {name: fill(name, stream, device, round_first) for name, stream in blueprint.streams.items()}
        return assemble(blueprint, models, device)


def assemble(blueprint: Blueprint, models: dict[str, nn.Module], device: torch.device) -> Any:
    """The lone model, or the pipeline around the models that dqc loaded."""
    if blueprint.source.pipeline_index is None:
        return models[structure.ALONE]
    return _pipeline(blueprint, models).to(device)


def fill(component: str, stream: Stream, device: torch.device, round_first: bool) -> nn.Module:
    """The stream's model, with its tensors in place."""
    allocate(stream.model, device)
    targets = disk_tensors(stream.model)
    with progress.task(f"Loading {component}", stream.nbytes) as advance:
        for name, start, values in chain.from_iterable(stream.pieces(device, round_first)):
            targets[name].view(-1)[start : start + values.numel()].copy_(values.reshape(-1))
            advance(values.nbytes)
    classes.mark_quantized(stream.model)
    return stream.model


def allocate(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps ties, and the buffers that the constructor computed."""
    state = model.state_dict(keep_vars=True)
    for names in tied_names(model):
        if isinstance(blank := state[names[0]], nn.Parameter):
            real = nn.Parameter(torch.empty(blank.shape, dtype=blank.dtype, device=device), blank.requires_grad)
            for owner, _, field in (name.rpartition(".") for name in names):
                model.get_submodule(owner).register_parameter(field, real)
    model.to(device)


def _pipeline(blueprint: Blueprint, models: dict[str, nn.Module]) -> Any:
    location, index = blueprint.source.location, blueprint.source.pipeline_index or {}
    location.fetch(
        [path for name, stored in blueprint.source.models.items() if name not in models for path in stored.files]
    )
    # Not DiffusionPipeline, which drops a passed model that is optional, as Wan's are, and loads the dense one.
    pipeline_class = classes.find_class("diffusers", index["_class_name"])
    try:
        pipe = pipeline_class.from_pretrained(
            location.folder,
            dtype=blueprint.dtype,
            variant=location.options.variant,
            use_safetensors=True,
            local_files_only=True,
            **{name: None for name, entry in index.items() if entry == [None, None]},
            **models,
        )
    except (OSError, ValueError, ImportError) as error:
        raise DqcError(f"diffusers cannot load the rest of {location.name}: {first_line(error)}") from error
    if dropped := [name for name, model in models.items() if getattr(pipe, name, None) is not model]:
        raise DqcError(
            f"{pipeline_class.__name__} did not take its {dropped[0]}. Load it yourself, and call dqc.quantize."
        )
    return pipe
