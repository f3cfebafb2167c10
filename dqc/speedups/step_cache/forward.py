"""A denoiser's `forward` that predicts some steps, from a history that the request holds."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError
from dqc.models.pipeline_hooks import watch_pipelines
from dqc.models.request import Rehearsal, current_request, step_of
from dqc.speedups.step_cache.history import Call, History
from dqc.speedups.step_cache.setting import Setting


def set_setting(model: nn.Module, setting: Setting | None) -> None:
    """None makes the model compute every step again."""
    if cached := vars(model).get("_step_cache"):
        cached.setting = setting
    elif setting is not None:
        holder, key = _innermost_forward(model)
        holder[key] = vars(model)["_step_cache"] = CachedForward(model, holder.get(key), setting)


def setting_of(model: nn.Module) -> Setting | None:
    return getattr(vars(model).get("_step_cache"), "setting", None)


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

    def __init__(self, model: nn.Module, inner: Any, setting: Setting | None) -> None:
        self.model, self.setting = model, setting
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
    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        if self.setting is None:
            return None
        step = step_of(self.model, args, kwargs, otherwise="step_cache computes every step")
        if step is None or isinstance(step, Rehearsal) or (request := current_request.get()) is None:
            return None
        if self not in request.history:
            refuse_other_cache(self.model)
            refuse_fresh_noise(step.stochastic_sampler)
            request.history[self] = History(self.setting, step, list(self.__signature__.parameters))
        return request.history[self].next_call(step, args, kwargs)


def _innermost_forward(model: nn.Module) -> tuple[dict[str, Any], str]:
    """accelerate's and diffusers' hooks keep the forward that they wrap, and put it back when they are removed."""
    own = types.MethodType(type(model).forward, model)
    holders: list[Any] = [vars(model), *map(vars, getattr(getattr(model, "_diffusers_hook", None), "_fn_refs", ()))]
    held = ((holder, key) for holder in holders for key, value in holder.items() if "forward" in key and value == own)
    return next(held, (vars(model), "forward"))
