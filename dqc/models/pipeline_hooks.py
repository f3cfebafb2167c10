"""diffusers' pipelines as hosts of requests. Each call opens one, whose step is read from that pipeline's scheduler."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dqc.models.pipeline_info import pipeline_bases, schedulers_of
from dqc.models.request import Request, Step, current_request
from dqc.models.sampler import Sampler
from dqc.models.scheduler_probe import sampler_of, stochastic_sampler
from dqc.models.tuned_for import check_call


class PipelineRequest(Request):
    def __init__(self, pipe: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.pipe, self.arguments = pipe, arguments
        # By a scheduler's id: its timesteps, as it holds them and as numbers. Reading them waits for a GPU.
        self.timesteps: dict[int, tuple[Any, list[float]]] = {}
        # Of the first output's scheduler: all its timesteps, and the places of those that run.
        self.times: list[float] = []
        self.places = range(0)

    def step_for(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step | None:
        if not (schedulers := schedulers_of(self.pipe, model)) or not self._times_of(scheduler := schedulers[0]):
            return None
        self.times = self._times_of(scheduler)
        if (place := self._place(scheduler, kwargs.get("timestep", args[1] if len(args) > 1 else None))) is None:
            return None
        if self.step is None or place < self.places.start + self.step.position or place not in self.places:
            self.step, self.places = None, self._places_from(scheduler, place)
        if place in self.places:
            self.advance(self._step_at(schedulers, place))
        return self.step

    def _times_of(self, scheduler: Any) -> list[float]:
        if (timesteps := getattr(scheduler, "timesteps", None)) is None:
            return []
        held, times = self.timesteps.get(id(scheduler), (None, []))
        if timesteps is not held:
            times = torch.as_tensor(timesteps).tolist()
            self.timesteps[id(scheduler)] = timesteps, times
        return times

    @property
    def _count(self) -> int | None:
        """How many timesteps the pipeline runs. Most say so, for their callbacks; older and modular ones do not."""
        return getattr(self.pipe, "_num_timesteps", None)

    def _place(self, scheduler: Any, timestep: Any) -> int | None:
        for counter in ("step_index", "begin_index"):
            if (place := getattr(scheduler, counter, None)) is not None:
                return place
        if self.step and (taken := getattr(scheduler, "counter", 0)):  # PNDM's, which repeats timesteps.
            return self.places.start + taken
        now = None if timestep is None else torch.as_tensor(timestep).flatten()[0].item()
        place = self.times.index(now) if now in self.times else None
        if not hasattr(scheduler, "step_index"):
            return place
        # It counts, but has taken no step yet. Some pipelines rescale the timestep, which then matches none or any.
        latest_start = max(len(self.times) - (self._count or len(self.times)), 0)
        return latest_start if place is None else min(place, latest_start)

    def _places_from(self, scheduler: Any, first_seen: int) -> range:
        """A second denoiser is first seen in the middle of a loop, and `denoising_end` cuts the loop's end."""
        if count := self._count:
            start = min(first_seen, max(len(self.times) - count, 0))
            return range(start, min(start + count, len(self.times)))
        end = len(self.times)
        if share := self.arguments.get("denoising_end"):
            cutoff = round(scheduler.config.num_train_timesteps * (1 - share))
            end = sum(time >= cutoff for time in self.times)
        return range(first_seen, end)

    def _step_at(self, schedulers: list[Any], place: int) -> Step:
        """The schedulers take their steps together. One that this call gave no timesteps takes none."""
        places, order = self.places, getattr(schedulers[0], "order", 1)
        position, total = place - places.start, -(-len(places) // order)
        stepping = [scheduler for scheduler in schedulers if places.stop <= len(self._times_of(scheduler))]
        names = (stochastic_sampler(scheduler, self.arguments) for scheduler in stepping)

        def samplers() -> list[Sampler]:
            return [sampler_of(scheduler, places) for scheduler in stepping]

        return Step(position // order, total, position, samplers, stochastic_sampler=next(filter(None, names), None))


def watch_pipelines() -> None:
    """Make every diffusers pipeline open a request when it is called. Nothing else about the call changes.

    It is done to the classes, because a denoiser can be put into any pipeline without dqc seeing that. And it is done
    anew for each model, because other libraries swap a class's `__call__` and later put back the one that they found.
    """
    for base in pipeline_bases():
        base.__init_subclass__ = classmethod(functools.partial(_watch_new_class, base))
        _watch(base)


def _watch_new_class(base: Any, pipeline_class: Any, **keywords: Any) -> None:
    super(base, pipeline_class).__init_subclass__(**keywords)
    _watch(pipeline_class)


def _watch(pipeline_class: Any) -> None:
    call = pipeline_class.__call__

    @functools.wraps(call)
    def call_as_request(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(current_request.get(), PipelineRequest | None):  # A step that was declared holds.
            return call(pipe, *args, **kwargs)
        check_call(pipe, args, kwargs)
        with PipelineRequest(pipe, kwargs) as request, request.running():
            return call(pipe, *args, **kwargs)

    if inspect.isfunction(call) and call.__code__ is not call_as_request.__code__:  # type: ignore[attr-defined]
        pipeline_class.__call__ = call_as_request
    for subclass in pipeline_class.__subclasses__():
        _watch(subclass)
