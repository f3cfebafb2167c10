"""Which denoising step a call of a denoiser belongs to. `wide_steps` and the step cache both ask here.

Requests share a denoiser but not a scheduler, so the denoiser cannot hold the answer. Instead each call of a pipeline
opens a request in its own thread, and the step is read from that pipeline's scheduler.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Step:
    # From 0, among the steps that really run: image-to-image skips the first ones, and `denoising_end` the last.
    index: int
    total: int
    # A second-order scheduler has two timesteps in a step. This counts timesteps.
    position: int
    time: float
    # What belongs to this denoising loop, and is dropped with it. Each user has a key of its own.
    state: dict[Any, Any]
    # None in a loop of the user's own.
    request: Request | None = None


@dataclass
class Request:
    """One call of a pipeline. It may hold several denoising loops, such as one for each chunk of a video."""

    pipe: Any
    arguments: Mapping[str, Any]
    # How many timesteps it runs, if the pipeline does not say.
    assumed_count: int | None = None
    scheduler: Any = None
    # Of the scheduler: all its timesteps, and the places of those that this loop runs.
    times: list[float] = field(default_factory=list)
    places: range = range(0)
    _timesteps: Any = None
    _last: Step | None = None

    def step_of(self, model: nn.Module, timestep: Any) -> Step | None:
        own = getattr(self.pipe, "prior_scheduler", None) if model is getattr(self.pipe, "prior", None) else None
        self.scheduler = scheduler = own or getattr(self.pipe, "scheduler", None)
        if (timesteps := getattr(scheduler, "timesteps", None)) is None:
            return None
        if timesteps is not self._timesteps:
            self._timesteps, self.times = timesteps, torch.as_tensor(timesteps).tolist()
        place = self._place(timestep)
        return None if place is None else self._advance(place)

    def _place(self, timestep: Any) -> int | None:
        for counter in ("step_index", "begin_index"):
            if (place := getattr(self.scheduler, counter, None)) is not None:
                return place
        now = None if timestep is None else torch.as_tensor(timestep).flatten()[0].item()
        place = self.times.index(now) if now in self.times else None
        if not hasattr(self.scheduler, "step_index"):
            return place
        # It counts, but has taken no step yet. Some pipelines rescale the timestep, which then matches none or any.
        latest_start = max(len(self.times) - (self._count() or len(self.times)), 0)
        return latest_start if place is None else min(place, latest_start)

    def _advance(self, place: int) -> Step | None:
        last = self._last
        if last is None or place < self.places.start + last.position or place not in self.places:
            last, self.places = None, self._places_from(place)
        if place not in self.places:
            return None
        position, order = place - self.places.start, getattr(self.scheduler, "order", 1)
        total, state = -(-len(self.places) // order), last.state if last else {}
        self._last = Step(position // order, total, position, self.times[place], state, self)
        return self._last

    def _places_from(self, first_seen: int) -> range:
        """A second denoiser is first seen in the middle of a loop, and `denoising_end` cuts the loop's end."""
        if count := self._count():
            start = min(first_seen, max(len(self.times) - count, 0))
            return range(start, min(start + count, len(self.times)))
        end = len(self.times)
        if share := self.arguments.get("denoising_end"):
            cutoff = round(self.scheduler.config.num_train_timesteps * (1 - share))
            end = sum(time >= cutoff for time in self.times)
        return range(first_seen, end)

    def _count(self) -> int | None:
        """How many timesteps the pipeline runs. Most say so, for their callbacks; older and modular ones do not."""
        return getattr(self.pipe, "_num_timesteps", None) or self.assumed_count


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.request: Request | None = None
        self.declared: Step | None = None
        # The step that a loop of the user's own has just finished.
        self.finished: Step | None = None


_thread = _ThisThread()


def step_of(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step | None:
    """The step that this call of a denoiser belongs to, or None if nothing says."""
    if _thread.declared or not _thread.request:
        return _thread.declared
    return _thread.request.step_of(model, _timestep(args, kwargs))


def step_of_own_pipeline(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step | None:
    """A pipeline class that is not diffusers' opens no request, so only the call stack shows it. It keeps no state."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if (timesteps := getattr(getattr(caller, "scheduler", None), "timesteps", None)) is not None:
            return Request(caller, {}, assumed_count=len(timesteps)).step_of(model, _timestep(args, kwargs))
        frame = frame.f_back
    return None


def _timestep(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return kwargs.get("timestep", args[1] if len(args) > 1 else None)


@contextmanager
def denoising_step(index: int, total: int) -> Iterator[None]:
    """For a loop of your own: denoisers called inside are at step `index`, from 0, of `total`."""
    outer, before, _thread.finished = _thread.declared, _thread.finished, None
    state = before.state if before and (before.index, before.total) == (index - 1, total) else {}
    _thread.declared = step = Step(index, total, index, index, state)
    try:
        yield
    finally:
        _thread.declared = outer
    _thread.finished = step if index < total - 1 else None


def watch_pipelines() -> None:
    """Make every diffusers pipeline open a request when it is called. Nothing else about the call changes.

    It is done to the classes, because a denoiser can be put into any pipeline without dqc seeing that. And it is done
    anew for each model, because other libraries swap a class's `__call__` and later put back the one that they found.
    """
    from diffusers import DiffusionPipeline, ModularPipeline

    for base in (DiffusionPipeline, ModularPipeline):
        base.__init_subclass__ = classmethod(functools.partial(_watch_new_class, base))
        _watch(base)


def _watch_new_class(base: Any, pipeline_class: Any, **keywords: Any) -> None:
    super(base, pipeline_class).__init_subclass__(**keywords)
    _watch(pipeline_class)


def _watch(pipeline_class: Any) -> None:
    call = pipeline_class.__call__

    @functools.wraps(call)
    def call_as_request(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.request = _thread.request, (request := Request(pipe, kwargs))
        try:
            return call(pipe, *args, **kwargs)
        finally:
            _thread.request = outer
            if request._last:  # A traceback would keep it alive.
                request._last.state.clear()

    if inspect.isfunction(call) and call.__code__ is not call_as_request.__code__:  # type: ignore[attr-defined]
        pipeline_class.__call__ = call_as_request
    for subclass in pipeline_class.__subclasses__():
        _watch(subclass)
