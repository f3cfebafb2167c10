"""One denoiser's past in one denoising loop, and whether its next call is computed or predicted."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dqc.errors import warn_once
from dqc.models.request import Step
from dqc.speedups.step_cache.mixing import Rule, mixes
from dqc.speedups.step_cache.predictor import CallIdentity, Predictor, kv_caches
from dqc.speedups.step_cache.schedule import Spacing, computed_steps, positions_of
from dqc.speedups.step_cache.setting import Setting, keys_of

# More calls than any kind of guidance makes in one step.
MOST_UNMATCHED = 8
# Enough values to tell two draws of noise apart, and few enough to end before what is joined to a latent.
COMPARED_VALUES = 16


class History:
    """A step's calls are told apart by their identity, then by order."""

    def __init__(self, setting: Setting, step: Step, parameters: list[str]) -> None:
        computed_steps(setting, step.total)  # It refuses a list that does not fit, before any step is taken.
        self.setting, self.first_step, self.parameters = setting, step, parameters
        self.samplers = step.samplers()
        # The first step shows it. That is always computed, so nothing needs to know sooner.
        self.is_guided = bool(step.is_guided)
        self.position = -1
        # How many calls in a row had no like call in the step before.
        self.unmatched = 0
        self.before: list[Predictor] = []
        self.now: list[Predictor] = []

    def next_call(self, step: Step, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        if step.position != self.position:
            # A mix is planned for a call that is made at every timestep.
            self.before, self.now = self.now if step.position == self.position + 1 else [], []
            self.position = step.position
        arguments = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        if step.position == self.first_step.position and step.is_guided is None:
            self.is_guided |= bool(self.now) or step.branch is not None or repeats_a_latent(arguments)
        identity, caches = CallIdentity.of(arguments, step.branch), kv_caches(arguments)
        predictor = self._take_predictor(identity)
        if predictor is None or not all(predictor.outputs):
            # A call that returns nothing for the sampler is made for what it writes, such as a KV cache.
            return Call(self, Predictor(identity, step.position), caches, mixes=[], is_predicted=False)
        first = predictor.first_position
        computed = first, *self._computed[bisect.bisect_right(self._computed, first) :]
        count = bisect.bisect_right(computed, step.position)
        rows = [mixes(sampler, computed, self.rule)[step.position, :count] for sampler in self.samplers]
        return Call(self, predictor, caches, rows, is_predicted=computed[count - 1] != step.position)

    def _take_predictor(self, identity: CallIdentity) -> Predictor | None:
        predictor = next((known for known in self.before if known.identity.matches(identity)), None)
        if predictor:
            self.before.remove(predictor)
        self.unmatched = 0 if predictor else self.unmatched + 1
        if self.unmatched == MOST_UNMATCHED:
            warn_once(
                "step_cache computes calls that it should predict, because they are unlike the last step's: "
                "their shapes or prompts change, or the pipeline's scheduler does not advance."
            )
        return predictor

    @cached_property
    def _computed(self) -> tuple[int, ...]:
        total, sampler = self.first_step.total, self.samplers[0]
        steps = computed_steps(self.setting, total, Spacing.suiting(sampler, self.is_guided))
        return positions_of(steps, total, len(sampler.times))

    @property
    def rule(self) -> Rule:
        keys = keys_of(self.setting)
        return Rule(keys.get("predict"), keys.get("slope"), self.is_guided)


@dataclass(frozen=True)
class Call:
    history: History
    predictor: Predictor
    caches: list[Any]
    # For each sampler, the weights of the outputs that the predictor has by the end of this call.
    mixes: Sequence[np.ndarray]
    is_predicted: bool

    @torch.compiler.disable
    def predict(self) -> Any:
        self.history.now.append(self.predictor)
        return self.predictor.predict(self.mixes, self.caches)

    @torch.compiler.disable
    def record(self, output: Any) -> Any:
        self.history.now.append(self.predictor)
        self.predictor.keep(output, self.caches)
        return self.predictor.correct(self.mixes, output, self.caches)


def repeats_a_latent(arguments: Mapping[str, Any]) -> bool:
    """Whether a batch holds its first latent twice, which is how the branches of guidance share one call."""
    for name in ("hidden_states", "sample", *arguments):
        value = arguments.get(name)
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.ndim > 1]
        if tensors:
            latents = tensors[0] if isinstance(value, Tensor) else tensors
            starts = [latent.flatten()[:COMPARED_VALUES] for latent in latents]
            return any(torch.equal(starts[0], start) for start in starts[1:])
    return False
