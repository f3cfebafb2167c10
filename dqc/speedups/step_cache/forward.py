"""A denoiser's `forward` that predicts some steps, from a history that the request holds."""

from __future__ import annotations

import inspect
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError, warn_once
from dqc.models.pipeline_hooks import watch_pipelines
from dqc.models.request import Rehearsal, Step, current_request, step_of
from dqc.speedups.step_cache.predictor import CallIdentity, Predictor, kv_caches
from dqc.speedups.step_cache.schedule import StepSchedule, computed_steps

# More calls than any kind of guidance makes in one step.
MOST_UNMATCHED = 8


def set_schedule(model: nn.Module, schedule: StepSchedule | None) -> None:
    """None makes the model compute every step again."""
    if cached := vars(model).get("_step_cache"):
        cached.schedule = schedule
    elif schedule is not None:
        holder, key = _innermost_forward(model)
        holder[key] = vars(model)["_step_cache"] = CachedForward(model, holder.get(key), schedule)


def schedule_of(model: nn.Module) -> StepSchedule | None:
    return getattr(vars(model).get("_step_cache"), "schedule", None)


def refuse_other_cache(model: nn.Module) -> None:
    if getattr(model, "is_cache_enabled", False):
        raise DqcError(
            "step_cache cannot work: diffusers' own cache counts on seeing every step. "
            "Call disable_cache(), or remove step_cache."
        )


def refuse_fresh_noise(stochastic_sampler: str | None) -> None:
    if stochastic_sampler:
        raise DqcError(
            f"step_cache cannot work: {stochastic_sampler} adds new noise on every step here, which no earlier step "
            "can predict. Use a deterministic scheduler, such as Euler, UniPC or DDIM with eta=0, or remove step_cache."
        )


class CachedForward:
    """Takes the place of a denoiser's `forward`, beneath offloading's hooks and above the compiled blocks.

    It holds nothing of any request, and holds the model as plain state, so that it can be copied and pickled.
    """

    def __init__(self, model: nn.Module, inner: Any, schedule: StepSchedule | None) -> None:
        self.model, self.schedule = model, schedule
        # None: the forward of the model's class.
        self.inner = None if inner == self._own_forward() else inner
        watch_pipelines()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_pipelines()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call_of(args, kwargs)
        if call is not None and call.is_predicted:
            return call.predict()
        output = (self.inner or self._own_forward())(*args, **kwargs)
        return output if call is None else call.record(output)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own_forward())

    def _own_forward(self) -> Any:
        return types.MethodType(type(self.model).forward, self.model)

    @torch.compiler.disable
    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self.schedule is None:
            return None
        step = step_of(self.model, args, kwargs, otherwise="step_cache computes every step")
        if step is None or isinstance(step, Rehearsal) or (request := current_request.get()) is None:
            return None
        if self not in request.history:
            refuse_other_cache(self.model)
            refuse_fresh_noise(step.stochastic_sampler)
            computed = computed_steps(self.schedule, step.total)
            request.history[self] = _History(computed, list(self.__signature__.parameters))
        return request.history[self].next_call(step, args, kwargs)


@dataclass
class _History:
    """One denoiser's past in one denoising loop. A step's calls are told apart by their identity, then by order."""

    computed: frozenset[int]
    parameters: list[str]
    position: int = -1
    # How many calls in a row had no like call in the step before.
    unmatched: int = 0
    before: list[Predictor] = field(default_factory=list)
    now: list[Predictor] = field(default_factory=list)

    def next_call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        if step.position != self.position:
            self.position, self.before, self.now = step.position, self.now, []
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        identity = CallIdentity.of(arguments, step.branch)
        predictor = next((known for known in self.before if known.identity.matches(identity)), None)
        if predictor:
            self.before.remove(predictor)
        self.unmatched = 0 if predictor else self.unmatched + 1
        if self.unmatched == MOST_UNMATCHED:
            warn_once(
                "step_cache computes calls that it should predict, because they are unlike the last step's: "
                "their shapes or prompts change, or the pipeline's scheduler does not advance."
            )
        # A call that returns nothing for the sampler is made for what it writes, such as a KV cache.
        is_predicted = bool(predictor and predictor.curves) and step.index not in self.computed
        return _Call(self, step, identity, kv_caches(arguments), predictor, is_predicted)


@dataclass(frozen=True)
class _Call:
    history: _History
    step: Step
    identity: CallIdentity
    caches: list[Any]
    predictor: Predictor | None
    is_predicted: bool

    @torch.compiler.disable
    def predict(self) -> Any:
        assert self.predictor is not None
        self.history.now.append(self.predictor)
        return self.predictor.predict(self.step.noise_levels, self.caches)

    @torch.compiler.disable
    def record(self, output: Any) -> Any:
        levels = self.step.noise_levels
        self.history.now.append(self.predictor or Predictor(self.identity, levels, output, self.caches))
        return self.predictor.update(levels, output, self.caches) if self.predictor else output


def _innermost_forward(model: nn.Module) -> tuple[dict[str, Any], str]:
    """accelerate's and diffusers' hooks keep the forward that they wrap, and put it back when they are removed."""
    own = types.MethodType(type(model).forward, model)
    holders: list[Any] = [vars(model), *map(vars, getattr(getattr(model, "_diffusers_hook", None), "_fn_refs", ()))]
    held = ((holder, key) for holder in holders for key, value in holder.items() if "forward" in key and value == own)
    return next(held, (vars(model), "forward"))
