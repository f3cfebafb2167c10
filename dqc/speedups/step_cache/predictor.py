"""One call's computed outputs, and their mixes in the form that the denoiser returns. `mixing` says how to mix."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dqc.errors import DqcError
from dqc.speedups.step_cache.mixing import KEPT

# Arguments with such a name say what is drawn. A call with other values in them is another call.
CONDITIONING = re.compile(r"encoder_hidden_states|pooled_projections|class_labels|cap_feats|context")
PLAIN_VALUES = (str, bool, type(None))
LEAVES = (Tensor, *PLAIN_VALUES)
# The name of an argument or an output that holds attention's keys and values. No sampler reads those.
KV_CACHE = re.compile(r"cache|past_key")


@dataclass(frozen=True)
class CallIdentity:
    """What must stay the same for two calls to lie on one curve. Callbacks may switch guidance off, or the prompt."""

    layout: tuple[Any, ...]
    conditioning: list[Tensor]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], branch: Hashable) -> CallIdentity:
        layout, conditioning = [branch], []
        for name, value in arguments.items():
            # This runs on skipped steps too, and most arguments are no containers.
            leaves, structure = ([value], None) if isinstance(value, LEAVES) else tree_flatten(value)
            layout += [name, structure, *map(_kind_of, leaves)]
            if CONDITIONING.search(name):
                conditioning += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return cls(tuple(layout), conditioning)

    def matches(self, other: CallIdentity) -> bool:
        pairs = zip(self.conditioning, other.conditioning, strict=True)
        return self.layout == other.layout and all(a is b or torch.equal(a, b) for a, b in pairs)


def _kind_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape
    return leaf if isinstance(leaf, PLAIN_VALUES) else None


class _GivenCache(NamedTuple):
    """Stands for a KV cache that the denoiser hands back as it got it."""

    # In `kv_caches`.
    place: int


def kv_caches(values: Mapping[str, Any]) -> list[Any]:
    """Each whole, and then their tensors, since a model may return those in a new container."""
    named = (value for name, value in values.items() if KV_CACHE.search(str(name)))
    caches = [value for value in named if not isinstance(value, int | float | str | None)]
    return caches and [*caches, *(leaf for leaf in tree_leaves(caches) if isinstance(leaf, Tensor))]


class Predictor:
    """For one of the calls that a step makes, such as the unconditional one of guidance.

    `caches` are the `kv_caches` of that call's arguments. None is ever copied or kept.
    """

    def __init__(self, identity: CallIdentity, position: int) -> None:
        self.identity, self.first_position = identity, position
        # For each of the last computed calls, its floating-point tensors.
        self.outputs: deque[list[Tensor]] = deque(maxlen=KEPT)

    def keep(self, output: Any, caches: list[Any]) -> None:
        """As copies, since pipelines change outputs in place and CUDA graphs overwrite them."""
        pairs = zip(self._take_apart(output, caches), self.slots, strict=True)
        self.outputs.append([leaf.clone() for leaf, slot in pairs if isinstance(slot, torch.dtype)])

    def predict(self, mixes: Sequence[np.ndarray], caches: list[Any]) -> Any:
        """`mixes` weigh the outputs so far. There is one for each tensor, and the last serves all that follow it."""
        for slot in self.slots:
            if isinstance(slot, type):
                raise DqcError(
                    f"step_cache cannot predict the {slot.__name__} that this denoiser returns, only the "
                    "floating-point tensors that a sampler uses. Remove step_cache."
                )
        leaves = [caches[slot.place] if isinstance(slot, _GivenCache) else slot for slot in self.slots]
        return self._put_together(leaves, mixes)

    def correct(self, mixes: Sequence[np.ndarray], output: Any, caches: list[Any]) -> Any:
        """The output that was just kept, with what it shows of the steps before it."""
        if all(np.allclose(mix[:-1], 0) for mix in mixes):
            return output
        return self._put_together(self._take_apart(output, caches), mixes)

    def _take_apart(self, output: Any, caches: list[Any]) -> list[Any]:
        """Return its leaves, and keep a slot for each.

        That is a predicted tensor's dtype, a plain value, a `_GivenCache`, or the type of what cannot be predicted.
        """
        returned = kv_caches(output) if isinstance(output, Mapping) else []
        slots: dict[int, Any] = {id(cache): type(cache) for cache in returned}
        slots |= {id(cache): _GivenCache(place) for place, cache in enumerate(caches)}
        leaves, self.structure = tree_flatten(output, is_leaf=lambda node: id(node) in slots)
        self.slots = [slots[id(leaf)] if id(leaf) in slots else _slot_for(leaf) for leaf in leaves]
        return leaves

    def _put_together(self, leaves: list[Any], mixes: Sequence[np.ndarray]) -> Any:
        histories = enumerate(zip(*self.outputs, strict=True))
        mixed = (_mixed(history, mixes[min(number, len(mixes) - 1)]) for number, history in histories)
        pairs = zip(leaves, self.slots, strict=True)
        filled = [next(mixed) if isinstance(slot, torch.dtype) else leaf for leaf, slot in pairs]
        return tree_unflatten(filled, self.structure)


def _mixed(history: Sequence[Tensor], mix: np.ndarray) -> Tensor:
    """In FP32, and from differences, so that what does not change stays exact."""
    newest = history[-1].float()
    result = newest.clone()
    for older, weight in zip(history[:-1], mix[-len(history) : -1].tolist(), strict=True):
        if abs(weight) > 1e-9:
            result.add_(older - newest, alpha=weight)
    return result.to(history[-1].dtype)


def _slot_for(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.dtype
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf)
