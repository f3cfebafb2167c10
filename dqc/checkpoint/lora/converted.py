"""Names in a family that `maker_names` has no table for, such as Lumina or LTX-2, by diffusers' LoRA converters.

Those drop alphas, biases and whole layers without a word, so they never see the real tensors. Each layer goes through
as a rank-1 stand-in that holds the numbers of its rows, and what comes out says where each row belongs.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from dqc.checkpoint.lora.keys import Kind, Layer, group_keys
from dqc.checkpoint.maker_names import Rows
from dqc.checkpoint.tensor_files import HeldTensor

_LOADER = "LoraLoaderMixin"
# Parts of the maker's denoiser that diffusers made components of their own, in LTX-2 and Anima.
_SPLIT_OFF = ("connectors", "text_conditioner")


def with_converted_names(layers: Sequence[Layer], heights: Sequence[int], loaders: Sequence[Any]) -> list[Layer]:
    """The same layers. Those whose every row a loader's converter placed say where; the rest are as they were."""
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


def loaders_for(model_class: type, pipeline_class: Any) -> list[Any]:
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
    for layer in group_keys({key: HeldTensor.of(path, tensor) for key, tensor in state.items()}, _SPLIT_OFF).layers:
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
