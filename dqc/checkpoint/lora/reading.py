"""A LoRA file as updates to layers, in one part for each model that it trains."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from dqc.checkpoint.lora.converted import loaders_for, with_converted_names
from dqc.checkpoint.lora.keys import Kind, Layer, Part, group_keys
from dqc.checkpoint.lora.matrices import MisfitError
from dqc.checkpoint.lora.names import ModelNames
from dqc.checkpoint.lora.request import Lora
from dqc.checkpoint.lora.scaling import Scaling
from dqc.checkpoint.lora.updates import Update, updates_of
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import read_header, read_metadata, some_names
from dqc.errors import DqcError
from dqc.models import classes

Layers = list[tuple[Layer, list[Update]]]
# Their trainers note one alpha for the whole file in its header, and diffusers honours it for them alone.
_ALPHA_IN_HEADER = ("MiniMaxH3Transformer3DModel",)


class LoraFile(NamedTuple):
    parts: dict[Part, Layers]
    token_embeddings: list[str]


def read_lora(lora: Lora, source: Source, names_of: Callable[[str], ModelNames]) -> LoraFile:
    tensors = read_header(lora.path)
    layers, embeddings, problems = group_keys(tensors, source.models)
    in_header = any(stored.model_class.__name__ in _ALPHA_IN_HEADER for stored in source.models.values())
    scaling, read = Scaling.of(lora, read_metadata(lora.path), in_header), []
    for layer in layers:
        try:
            read.append((layer, updates_of(layer, scaling)))
        except MisfitError as misfit:
            problems |= dict.fromkeys(layer.keys, str(misfit))
    if problems:
        refuse(lora, problems)
    if all(update.replaces for _, updates in read for update in updates):
        raise DqcError(
            f"{lora.path} holds no LoRA factors or differences, but {some_names(list(tensors)) or 'nothing'}. Name a "
            "LoRA; a whole model is loaded as the model."
        )
    parts: dict[Part, Layers] = {}
    for layer, updates in _with_other_families_names(read, source, names_of):
        parts.setdefault(layer.part, []).append((layer, updates))
    return LoraFile(parts, embeddings)


def refuse(lora: Lora, problems: dict[str, str], component: str | None = None) -> NoReturn:
    (key, reason), *_ = problems.items()
    others = f" Nor can {some_names(list(problems)[1:])}." if len(problems) > 1 else ""
    raise DqcError(
        f"{key} in {lora.path} cannot be merged{f' into {component}' if component else ''}: {reason}.{others} Merging "
        "the rest would drop a part. Is the file for another model? If it is for another component, aim it there with "
        "FILE@COMPONENT. Otherwise, try it as an adapter with load_lora_weights."
    )


def _with_other_families_names(layers: Layers, source: Source, names_of: Callable[[str], ModelNames]) -> Layers:
    denoiser = next(iter(source.denoisers), None)
    own = [(layer, updates) for layer, updates in layers if layer.part is Kind.DENOISER]
    if denoiser is None or not own:
        return layers
    if (names := names_of(denoiser)).knows_makers_names or all(names.has(layer) for layer, _ in own):
        return layers
    index = source.pipeline_index
    pipeline_class = index and classes.find_class("diffusers", index["_class_name"])
    loaders = loaders_for(source.models[denoiser].model_class, pipeline_class)
    heights = [updates[0].values.height for _, updates in own]
    converted = with_converted_names([layer for layer, _ in own], heights, loaders)
    others = [(layer, updates) for layer, updates in layers if layer.part is not Kind.DENOISER]
    return [*zip(converted, (updates for _, updates in own), strict=True), *others]
