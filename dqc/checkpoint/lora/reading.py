"""A LoRA file as updates to layers, in one part for each model that it trains."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dqc.checkpoint.lora.header import Header
from dqc.checkpoint.lora.keys import Kind, Layer, Part, flattened, group_keys
from dqc.checkpoint.lora.matrices import MisfitError
from dqc.checkpoint.lora.names import ModelNames
from dqc.checkpoint.lora.request import Lora
from dqc.checkpoint.lora.updates import Update, updates_of
from dqc.checkpoint.maker_names import Rows, family_of, matches
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import HeldTensor, read_header, read_metadata, some_names
from dqc.errors import DqcError
from dqc.models import classes

Layers = list[tuple[Layer, list[Update]]]
_LOADER = "LoraLoaderMixin"


class LoraFile(NamedTuple):
    parts: dict[Part, Layers]
    token_embeddings: list[str]


def read_lora(lora: Lora, source: Source, names_of: Callable[[str], ModelNames]) -> LoraFile:
    tensors = read_header(lora.path)
    layers, embeddings, problems = group_keys(tensors, source.models)
    header, read = Header(lora, read_metadata(lora.path), layers), []
    for layer in layers:
        try:
            read.append((layer, updates_of(layer, header)))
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
        parts.setdefault(_part_of(layer, source), []).append((layer, updates))
    return LoraFile(parts, embeddings)


def _part_of(layer: Layer, source: Source) -> Part:
    """diffusers has made components of their own of some parts of the maker's denoiser."""
    for denoiser in source.denoisers if layer.part is Kind.DENOISER else ():
        family = family_of(source.models[denoiser].model_class)
        for component, pattern in family.split_off.items() if family else ():
            if matches(pattern, flattened(layer.name)):
                return component
    return layer.part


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
    loaders = _loaders_for(source.models[denoiser].model_class, pipeline_class)
    heights = [updates[0].values.height for _, updates in own]
    if sum(heights) > names.row_count:  # Small factors can claim any height, and each row would get a number.
        return layers
    converted = _with_converted_names([layer for layer, _ in own], heights, loaders)
    others = [(layer, updates) for layer, updates in layers if layer.part is not Kind.DENOISER]
    return [*zip(converted, (updates for _, updates in own), strict=True), *others]


def _with_converted_names(layers: Sequence[Layer], heights: Sequence[int], loaders: Sequence[Any]) -> list[Layer]:
    """The same layers. Those whose every row a loader's converter placed say where; the rest are as they were.

    diffusers' converters drop alphas, biases and whole layers without a word, so they never see the real tensors. Each
    layer goes through as a rank-1 stand-in that holds the numbers of its rows.
    """
    firsts = [0, *accumulate(heights)]
    stand_ins: dict[str, Tensor] = {}
    for layer, first, height in zip(layers, firsts, heights, strict=False):
        stand_ins |= _stand_in(layer, torch.arange(first, first + height, dtype=torch.float64))
    for loader in loaders:
        try:
            result = loader.lora_state_dict(dict(stand_ins))
        except Exception:  # A converter raises anything at names that it does not know. The caller reports those.
            continue
        found: list[dict[int, tuple[Layer, int]]] = [{} for _ in layers]
        for target, numbers in _converted_rows(result[0] if isinstance(result, tuple) else result, layers[0]):
            for row, number in enumerate(numbers):
                if 0 <= (place := bisect.bisect_right(firsts, number) - 1) < len(layers):
                    found[place][number] = target, row
        return [_placed(*each) for each in zip(layers, found, heights, strict=True)]
    return list(layers)


def _loaders_for(model_class: type, pipeline_class: Any) -> list[Any]:
    """The pipeline's own, and those that diffusers names after the model, so that a lone model finds one too."""
    from diffusers.loaders import lora_pipeline

    names = [name for name in vars(lora_pipeline) if name.endswith(_LOADER) and name != _LOADER]
    own = [name for name in names if model_class.__name__.startswith(name.removesuffix(_LOADER))]
    loaders = [pipeline_class, *(getattr(lora_pipeline, name) for name in sorted(own, key=len, reverse=True))]
    return [loader for loader in loaders if hasattr(loader, "lora_state_dict")]


def _stand_in(layer: Layer, numbers: Tensor) -> dict[str, Tensor]:
    """Under the file's own keys, by whose spelling a converter tells the trainers apart."""
    keys = {role: f"{layer.prefix}{layer.name}.lora_{letter}.weight" for role, letter in (("down", "A"), ("up", "B"))}
    keys |= {role: entry.key for role, entry in layer.entries.items() if role in keys}
    return {keys["down"]: numbers.new_ones(1, 1), keys["up"]: numbers[:, None]}


def _converted_rows(state: Mapping[str, Tensor], sample: Layer) -> Iterator[tuple[Layer, list[int]]]:
    path = next(iter(sample.entries.values())).tensor.path
    for layer in group_keys({key: HeldTensor.of(path, tensor) for key, tensor in state.items()}, ()).layers:
        if {"up", "down"} <= layer.entries.keys() and state[layer.entries["down"].key].tolist() == [[1]]:
            yield layer, state[layer.entries["up"].key].flatten().long().tolist()


def _placed(layer: Layer, found: Mapping[int, tuple[Layer, int]], height: int) -> Layer:
    places = [found[number] for number in sorted(found)]
    if not places or len(places) != height:
        return layer
    runs = []
    for (name, _), run in groupby(enumerate(places), key=lambda item: (item[1][0].name, item[1][1] - item[0])):
        rows = [row for _, (_, row) in run]
        runs.append(Rows(name, rows[0], rows[-1] + 1))
    part = places[0][0].part
    return replace(layer, part=layer.part if part is Kind.DENOISER else part, converted=tuple(runs))
