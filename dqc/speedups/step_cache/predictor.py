"""Predict a denoiser's output from its last two: linear extrapolation, with a corrector.

Once the next step has been computed, the outputs that were extrapolated can be interpolated instead, which is far
closer. The scheduler has already used them, so the difference is added to the output just computed. This is the
predictor-corrector scheme of ODE solvers, and costs no call of the model.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dqc.errors import DqcError
from dqc.models.request import NoiseLevel

# Arguments with such a name say what is drawn. A call with other values in them is another call.
CONDITIONING = ("encoder_hidden_states", "pooled_projections", "class_labels", "cap_feats", "context")
PLAIN_VALUES = (str, bool, type(None))
# The name of an argument or an output that holds attention's keys and values. No sampler reads those.
KV_CACHE = re.compile(r"cache|past_key")


@dataclass(frozen=True)
class CallIdentity:
    """What must stay the same for two calls to lie on one curve. Callbacks may switch guidance off, or the prompt."""

    layout: tuple[Any, ...]
    conditioning: list[Tensor]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], branch: Hashable) -> CallIdentity:
        leaves, structure = tree_flatten(dict(arguments))
        kinds = (v.shape if isinstance(v, Tensor) else v if isinstance(v, PLAIN_VALUES) else None for v in leaves)
        named = [value for name, value in arguments.items() if any(word in name for word in CONDITIONING)]
        return cls((branch, structure, *kinds), [leaf for leaf in tree_leaves(named) if isinstance(leaf, Tensor)])

    def matches(self, other: CallIdentity) -> bool:
        pairs = zip(self.conditioning, other.conditioning, strict=True)
        return self.layout == other.layout and all(a is b or torch.equal(a, b) for a, b in pairs)


class _Curve:
    """One output tensor, along its own noise levels."""

    def __init__(self, value: Tensor, level: NoiseLevel) -> None:
        self.value, self.time = value, level.time
        # The change of the value for a unit of time.
        self.slope = torch.zeros_like(value)
        # Over the steps predicted since: the sum of each one's distance in time from here, times its length.
        self.lag = 0.0

    def predict(self, level: NoiseLevel) -> Tensor:
        distance = level.time - self.time
        self.lag += distance * level.length
        return self.value.add(self.slope, alpha=distance)

    def update(self, value: Tensor, level: NoiseLevel) -> Tensor:
        """Take a computed value, and return a copy that is corrected for the steps before it."""
        # A second-order scheduler visits each time twice.
        slope = self.slope if level.time == self.time else (value - self.value) / (level.time - self.time)
        corrected = value.add(slope - self.slope, alpha=self.lag / level.length if level.length else 0)
        self.value, self.time, self.slope, self.lag = value, level.time, slope, 0.0
        return corrected


class _GivenCache(NamedTuple):
    """Stands for a KV cache that the denoiser hands back as it got it."""

    # In `kv_caches`.
    place: int


def kv_caches(values: Mapping[str, Any]) -> list[Any]:
    """Each whole, and then their tensors, since a model may return those in a new container."""
    named = (value for name, value in values.items() if KV_CACHE.search(str(name)))
    caches = [value for value in named if not isinstance(value, int | float | str | None)]
    return [*caches, *(leaf for leaf in tree_leaves(caches) if isinstance(leaf, Tensor))]


class Predictor:
    """For one of the calls that a step makes, such as the unconditional one of guidance.

    `caches` are the `kv_caches` of that call's arguments. None is ever copied or kept.
    """

    def __init__(self, identity: CallIdentity, levels: Sequence[NoiseLevel], output: Any, caches: list[Any]) -> None:
        self.identity = identity
        self.curves = list(map(_Curve, self._copies(self._take_apart(output, caches)), _for_each_output(levels)))

    def predict(self, levels: Sequence[NoiseLevel], caches: list[Any]) -> Any:
        for slot in self.slots:
            if isinstance(slot, type):
                raise DqcError(
                    f"step_cache cannot predict the {slot.__name__} that this denoiser returns, only the "
                    "floating-point tensors that a sampler uses. Remove step_cache."
                )
        leaves = [caches[slot.place] if isinstance(slot, _GivenCache) else slot for slot in self.slots]
        return self._put_together(leaves, list(map(_Curve.predict, self.curves, _for_each_output(levels))))

    def update(self, levels: Sequence[NoiseLevel], output: Any, caches: list[Any]) -> Any:
        """Take a computed output, and return it corrected for the steps before it."""
        needs_correcting = any(curve.lag for curve in self.curves) and any(level.length for level in levels)
        leaves = self._take_apart(output, caches)
        corrected = list(map(_Curve.update, self.curves, self._copies(leaves), _for_each_output(levels)))
        return self._put_together(leaves, corrected) if needs_correcting else output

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

    def _copies(self, leaves: list[Any]) -> list[Tensor]:
        """In FP32. They are copies, since pipelines change outputs in place and CUDA graphs overwrite them."""
        pairs = zip(leaves, self.slots, strict=True)
        return [leaf.to(torch.float32, copy=True) for leaf, slot in pairs if isinstance(slot, torch.dtype)]

    def _put_together(self, leaves: list[Any], values: list[Tensor]) -> Any:
        each, pairs = iter(values), zip(leaves, self.slots, strict=True)
        filled = [next(each).to(slot) if isinstance(slot, torch.dtype) else leaf for leaf, slot in pairs]
        return tree_unflatten(filled, self.structure)


def _for_each_output(levels: Sequence[NoiseLevel]) -> Iterator[NoiseLevel]:
    return chain(levels, repeat(levels[-1]))


def _slot_for(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.dtype
    return leaf if isinstance(leaf, int | float | str | None) else type(leaf)
