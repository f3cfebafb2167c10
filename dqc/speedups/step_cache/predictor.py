"""Predict a denoiser's output from its last two: linear extrapolation, with a corrector.

Once the next step has been computed, the outputs that were extrapolated can be interpolated instead, which is far
closer. The scheduler has already used them, so the difference is added to the output just computed. This is the
predictor-corrector scheme of ODE solvers, and costs no call of the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dqc.errors import DqcError

# Arguments with such a name say what is drawn. A call with other values in them is another call.
CONDITIONING = ("encoder_hidden_states", "pooled_projections", "class_labels", "cap_feats", "context")
PLAIN_VALUES = (str, bool, type(None))


@dataclass(frozen=True)
class CallIdentity:
    """What must stay the same for two calls to lie on one curve. Callbacks may switch guidance off, or the prompt."""

    layout: tuple[Any, ...]
    conditioning: list[Tensor]

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> CallIdentity:
        leaves, structure = tree_flatten(dict(arguments))
        kinds = (v.shape if isinstance(v, Tensor) else v if isinstance(v, PLAIN_VALUES) else None for v in leaves)
        named = [value for name, value in arguments.items() if any(word in name for word in CONDITIONING)]
        return cls((structure, *kinds), [leaf for leaf in tree_leaves(named) if isinstance(leaf, Tensor)])

    def matches(self, other: CallIdentity) -> bool:
        pairs = zip(self.conditioning, other.conditioning, strict=True)
        return self.layout == other.layout and all(a is b or torch.equal(a, b) for a, b in pairs)


class Predictor:
    """For one of the calls that a step makes, such as the unconditional one of guidance."""

    def __init__(self, identity: CallIdentity, time: float, output: Any) -> None:
        self.identity, self.time = identity, time
        self.values = self._take_apart(output)
        # The change of each value for a unit of time.
        self.slopes = [torch.zeros_like(value) for value in self.values]
        # Over the steps predicted since: the sum of each one's distance in time from here, times its length.
        self.lag = 0.0

    def predict(self, time: float, length: float) -> Any:
        """`length` is how much time this step covers."""
        for leaf in self.leaves:
            if not isinstance(leaf, torch.dtype | int | float | str | None):
                raise DqcError(
                    f"step_cache cannot predict the {type(leaf).__name__} that this denoiser returns, only "
                    "floating-point tensors. Remove step_cache."
                )
        distance = time - self.time
        self.lag += distance * length
        return self._put_together([v.add(s, alpha=distance) for v, s in zip(self.values, self.slopes, strict=True)])

    def update(self, time: float, length: float, output: Any) -> Any:
        """Take a computed output, and return it corrected for the steps before it. A `length` of 0 corrects nothing."""
        values, slopes = self._take_apart(output), self.slopes
        if time != self.time:  # A second-order scheduler visits each time twice.
            slopes = [(new - old) / (time - self.time) for new, old in zip(values, self.values, strict=True)]
        if self.lag and length:
            parts = zip(values, slopes, self.slopes, strict=True)
            output = self._put_together([value.add(new - old, alpha=self.lag / length) for value, new, old in parts])
        self.time, self.values, self.slopes, self.lag = time, values, slopes, 0.0
        return output

    def _take_apart(self, output: Any) -> list[Tensor]:
        """FP32 copies, since pipelines change outputs in place and CUDA graphs overwrite them."""
        leaves, self.structure = tree_flatten(output)
        # A tensor that is predicted leaves only its dtype here.
        self.leaves = [leaf.dtype if _is_predicted(leaf) else leaf for leaf in leaves]
        return [leaf.to(torch.float32, copy=True) for leaf in leaves if _is_predicted(leaf)]

    def _put_together(self, values: list[Tensor]) -> Any:
        each = iter(values)
        leaves = [next(each).to(leaf) if isinstance(leaf, torch.dtype) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)


def _is_predicted(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()
