"""Run one of diffusers' converters without reading a weight.

It gets tensors on `meta`, and each operation on them is noted. What it returns becomes tensors that read the right
parts of the file when asked. A view needs no note: its storage and offset say what it shows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.lazy_tensors import Computed, Run, reshaped, splice
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor

Converter = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class Converted(NamedTuple):
    tensors: Tensors
    # Those that the converter neither used nor took out of the state dict to discard.
    overlooked: list[str]


def on_meta(tensors: Tensors) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


@torch.inference_mode(False)  # In that mode, nothing counts a tensor's changes.
def trace(convert: Converter, tensors: Tensors) -> Converted:
    state = on_meta(tensors)
    tracer = _Tracer({blank.untyped_storage(): _Origin(tensors[name], {name}) for name, blank in state.items()})
    path = next(iter(tensors.values())).path
    with tracer:
        outputs = convert(state)
    converted = {name: tracer.lazy(t) if t.is_meta else HeldTensor.of(path, t) for name, t in outputs.items()}
    left, used = (tracer.names(list(group.values())) for group in (state, outputs))
    return Converted(converted, sorted(left - used))


class _Origin(NamedTuple):
    """What fills a storage, and the names of the file's tensors that it is made from."""

    values: ReadableTensor
    names: set[str]


class _Tracer(TorchFunctionMode):
    def __init__(self, origins: dict[torch.UntypedStorage, _Origin]) -> None:
        self.origins = origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.split and not isinstance(args[1], int):
            args = (args[0], in_proportion(args[1], args[0].shape[(kwargs or {}).get("dim", 0)]), *args[2:])
        result = func(*args, **(kwargs := kwargs or {}))
        if isinstance(result, Tensor) and result.is_meta and result.untyped_storage() not in self.origins:
            result = result.contiguous()
            names = self.names([args, list(kwargs.values())])
            self.origins[result.untyped_storage()] = _Origin(self._made_by(func, args, kwargs, result), names)
        return result

    def lazy(self, view: Tensor) -> ReadableTensor:
        if view._version:
            raise ValueError("its converter changes a tensor in place")
        base, start = self.origins[view.untyped_storage()].values, int(view.storage_offset())
        if view.dtype != base.dtype:
            raise ValueError("its converter reinterprets a tensor's bytes")
        if view.is_contiguous():
            return splice([Run(base, start, start + view.numel())], view.shape)
        return _whole(base, view, lambda: base.read(start, base.numel).as_strided(view.shape, view.stride()))

    def names(self, value: Any) -> set[str]:
        if isinstance(value, list | tuple):
            return set().union(*map(self.names, value))
        return self.origins[value.untyped_storage()].names if isinstance(value, Tensor) and value.is_meta else set()

    def _made_by(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> ReadableTensor:
        if func in (Tensor.clone, Tensor.contiguous):
            return self.lazy(args[0])
        if func is torch.cat and (*args[1:], kwargs.get("dim", 0))[0] == 0 and len({t.dtype for t in args[0]}) == 1:
            return splice([Run(part, 0, part.numel) for part in map(self.lazy, args[0])], result.shape)

        def real(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(real, value))
            return self.lazy(value).whole() if isinstance(value, Tensor) and value.is_meta else value

        inputs = (
            value
            for value in (args[0] if args and isinstance(args[0], list | tuple) else args)
            if isinstance(value, Tensor) and value.is_meta
        )
        origins = chain((self.origins[value.untyped_storage()] for value in inputs), self.origins.values())
        return _whole(
            next(origins).values, result, lambda: func(*real(args), **{k: real(v) for k, v in kwargs.items()})
        )


@dataclass(frozen=True, eq=False)
class Derived(Computed):
    # The first of the tensors that it is made from.
    origin: ReadableTensor


def _whole(origin: ReadableTensor, like: Tensor, compute: Callable[[], Tensor]) -> ReadableTensor:
    """For a transpose or a sum, where a piece of the result may need all of the inputs."""
    flat = Derived(origin.path, like.dtype, (1, like.numel()), lambda start, stop: compute(), origin)
    return reshaped(flat, like.shape)


def in_proportion(sizes: Sequence[int], total: int) -> list[int]:
    """Converters hard-code the published model's width. Others keep its proportions; shapes are checked later."""
    edges = [edge * total // sum(sizes) for edge in accumulate(sizes, initial=0)]
    return [end - first for first, end in pairwise(edges)]
