"""Calls of a pipeline's models, recorded during generation so that they can be made again without the pipeline."""

from __future__ import annotations

import copy
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from dqc.generation.generator import Generator
from dqc.generation.sampling import Sample


class Recording:
    """Keeps calls' tensors on disk, so that memory does not grow with their number.

    The file has no name, so the system removes it even if the process is killed.
    """

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def add(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        leaves, structure = tree_flatten((args, dict(kwargs)))
        tensors = {str(place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        content = save({place: tensor.detach().to("cpu", copy=True).contiguous() for place, tensor in tensors.items()})
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(content)
        devices = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return Call(self, start, len(content), devices, structure)

    def read(self, start: int, length: int) -> dict[str, Tensor]:
        self._file.seek(start)
        return load(self._file.read(length))


@dataclass(frozen=True)
class Call:
    recording: Recording
    start: int
    length: int
    # The arguments, flattened, with the device in each tensor's place.
    leaves: list[Any]
    structure: Any

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.leaves)
        for place, tensor in self.recording.read(self.start, self.length).items():
            leaves[int(place)] = tensor.to(leaves[int(place)], copy=True)
        return tree_unflatten(leaves, self.structure)

    def repeat(self, model: nn.Module) -> Any:
        args, kwargs = self.arguments()
        return model(*args, **kwargs)


def record_calls(
    generator: Generator, sample: Sample, models: Mapping[str, nn.Module], recording: Recording, most: int
) -> dict[str, list[Call]]:
    """Generate a sample, and keep up to `most` calls of each model, spread over the steps differently each time."""
    calls: dict[str, list[Call]] = defaultdict(list)

    def keep(name: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[name].append(every_call.add(args, kwargs))

    with Recording() as every_call, ExitStack() as hooks:
        for name, model in models.items():
            hooks.enter_context(model.register_forward_pre_hook(partial(keep, name), with_kwargs=True))
        # On a copy, because generating replaces the scheduler.
        replace(generator, pipe=copy.copy(generator.pipe)).generate(sample)
        kept = {name: _thinned(own, most, sample.index) for name, own in calls.items()}
        return {name: [recording.add(*call.arguments()) for call in own] for name, own in kept.items()}


def _thinned(calls: list[Call], most: int, turn: int) -> list[Call]:
    phase = turn * 0.618 % 1  # The golden ratio covers the gaps evenly, however many samples there are.
    return [calls[place] for place in sorted({int((place + phase) * len(calls) / most) for place in range(most)})]
