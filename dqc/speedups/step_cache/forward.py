"""The step cache: compute the denoiser on some steps, and predict its output on the others."""

from __future__ import annotations

import inspect
import logging
import re
import types
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError
from dqc.layers import step_policy
from dqc.models.request import Step, step_of, watch_pipelines
from dqc.speedups.step_cache.predictor import CallIdentity, Predictor
from dqc.speedups.step_cache.schedule import StepSchedule, computed_steps

logger = logging.getLogger(__name__)

# Schedulers that draw new noise on every step, by their class names.
STOCHASTIC = re.compile(r"Ancestral|SDE|Sde|DDPM|LCM|TCD|SCM|SASolver|Stochastic|Consistency|UnCLIP|RePaint|XDPM")
# More calls than any kind of guidance makes in one step.
MOST_UNMATCHED = 8


def set_step_cache(model: nn.Module, schedule: StepSchedule | None) -> None:
    """None makes the model compute every step again."""
    if cached := vars(model).get("_step_cache"):
        cached.schedule = schedule
    elif schedule is not None:
        holder, key = _innermost_forward(model)
        holder[key] = vars(model)["_step_cache"] = CachedForward(model, holder.get(key), schedule)


def step_cache_of(model: nn.Module) -> StepSchedule | None:
    return getattr(vars(model).get("_step_cache"), "schedule", None)


def obstacle(model: nn.Module | None, scheduler: Any, arguments: Any) -> str | None:
    """Why a step cache cannot work with these, and the cure; or None."""
    if getattr(model, "is_cache_enabled", False):
        return "diffusers' own cache counts on seeing every step. Call disable_cache(), or remove step_cache."
    config, name = getattr(scheduler, "config", {}), type(scheduler).__name__
    takes_eta = scheduler is not None and "eta" in inspect.signature(scheduler.step).parameters
    is_sde = str(config.get("algorithm_type")).startswith("sde") or config.get("stochastic_sampling")
    if STOCHASTIC.search(name) or is_sde or (takes_eta and arguments.get("eta")):
        return (
            f"{name} adds new noise on every step here, which no earlier step can predict. Use a deterministic "
            "scheduler, such as Euler, UniPC, or DDIM with eta=0, or remove step_cache."
        )
    return None


def require_workable(model: nn.Module, scheduler: Any, arguments: Any) -> None:
    if why := obstacle(model, scheduler, arguments):
        raise DqcError(f"step_cache cannot work: {why}")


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
        if self.schedule is None or step_policy.current.forced is not None:
            return None
        if (step := step_of(self.model, args, kwargs)) is None:
            step_policy.warn_of_unknown_step(type(self.model).__name__, "step_cache", "computed")
            return None
        if self not in step.state:
            request = step.request
            require_workable(self.model, request and request.scheduler, request and request.arguments)
            step.state[self] = _History(computed_steps(self.schedule, step.total), list(self.__signature__.parameters))
        return step.state[self].next_call(step, args, kwargs)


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
        identity = CallIdentity.of(dict(zip(self.parameters, args, strict=False)) | kwargs)
        predictor = next((known for known in self.before if known.identity.matches(identity)), None)
        if predictor:
            self.before.remove(predictor)
        self.unmatched = 0 if predictor else self.unmatched + 1
        if self.unmatched == MOST_UNMATCHED:
            _warn_of_no_gain(type(step.request.pipe).__name__ if step.request else "this loop")
        return _Call(self, step, identity, predictor, predictor is not None and step.index not in self.computed)


@dataclass(frozen=True)
class _Call:
    history: _History
    step: Step
    identity: CallIdentity
    predictor: Predictor | None
    is_predicted: bool

    @torch.compiler.disable
    def predict(self) -> Any:
        assert self.predictor is not None
        self.history.now.append(self.predictor)
        return self.predictor.predict(self.step.time, _length(self.step))

    @torch.compiler.disable
    def record(self, output: Any) -> Any:
        self.history.now.append(self.predictor or Predictor(self.identity, self.step.time, output))
        return self.predictor.update(self.step.time, _length(self.step), output) if self.predictor else output


@cache
def _warn_of_no_gain(pipeline: str) -> None:
    logger.warning(
        f"step_cache computes calls that it should predict, because those of {pipeline} are unlike the last step's: "
        "their shapes or prompts change, or the pipeline's scheduler does not advance."
    )


def _length(step: Step) -> float:
    """The weight that the scheduler gives this step's output, up to a factor; 0 where the corrector does not apply.

    It needs a scheduler that sums one output for each step, which one that takes the output for the picture does not.
    """
    if (request := step.request) is None or len(request.places) != step.total or len(request.times) < 2:
        return 0.0
    if getattr(request.scheduler, "config", {}).get("prediction_type") == "sample":
        return 0.0
    place = min(request.places[step.position], len(request.times) - 2)
    return abs(request.times[place] - request.times[place + 1])


def _innermost_forward(model: nn.Module) -> tuple[dict[str, Any], str]:
    """accelerate's and diffusers' hooks keep the forward that they wrap, and put it back when they are removed."""
    own = types.MethodType(type(model).forward, model)
    holders: list[Any] = [vars(model), *map(vars, getattr(getattr(model, "_diffusers_hook", None), "_fn_refs", ()))]
    held = ((holder, key) for holder in holders for key, value in holder.items() if "forward" in key and value == own)
    return next(held, (vars(model), "forward"))
