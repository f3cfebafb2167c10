"""Calls of a pipeline's models, recorded during generation so that they can be made again without the pipeline."""

from __future__ import annotations

import copy
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from dqc.generation.generator import Generator
from dqc.generation.sampling import Sample


@dataclass(frozen=True)
class Call:
    """Its tensors wait on disk, so that memory does not grow with the number of calls."""

    path: Path
    # The arguments, flattened, with the device in each tensor's place.
    leaves: list[Any]
    structure: Any

    @classmethod
    def record(cls, folder: Path, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        leaves, structure = tree_flatten((args, dict(kwargs)))
        tensors = {str(place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        path = folder / f"{uuid.uuid4().hex}.safetensors"
        save_file({place: tensor.detach().to("cpu", copy=True).contiguous() for place, tensor in tensors.items()}, path)
        return cls(path, [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)

    def repeat(self, model: nn.Module) -> Any:
        leaves = list(self.leaves)
        for place, tensor in load_file(self.path).items():
            leaves[int(place)] = tensor.to(leaves[int(place)], copy=True)
        args, kwargs = tree_unflatten(leaves, self.structure)
        return model(*args, **kwargs)


def record_calls(
    generator: Generator, sample: Sample, models: Mapping[str, nn.Module], folder: Path, most: int
) -> dict[str, list[Call]]:
    """Generate a sample, and keep up to `most` calls of each model, spread over the steps differently each time."""
    calls: dict[str, list[Call]] = defaultdict(list)

    def keep(name: str, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[name].append(Call.record(folder, args, kwargs))

    with ExitStack() as stack:
        for name, model in models.items():
            stack.enter_context(model.register_forward_pre_hook(partial(keep, name), with_kwargs=True))
        # On a copy, because generating replaces the scheduler.
        replace(generator, pipe=copy.copy(generator.pipe)).generate(sample)
    return {name: _thinned(own, most, sample.index) for name, own in calls.items()}


def _thinned(calls: list[Call], most: int, turn: int) -> list[Call]:
    phase = turn * 0.618 % 1  # The golden ratio covers the gaps evenly, however many samples there are.
    kept = {int((place + phase) * len(calls) / most) for place in range(most)}
    for place, call in enumerate(calls):
        if place not in kept:
            call.path.unlink()
    return [calls[place] for place in sorted(kept)]
