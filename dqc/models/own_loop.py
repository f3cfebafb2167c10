"""A denoising loop of the user's own, as a host of requests."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dqc.errors import DqcError, warn_once
from dqc.models.request import Request, Step
from dqc.models.sampler import Sampler
from dqc.models.scheduler_probe import sampler_of, stochastic_sampler

Sigmas = Tensor | Sequence[float] | Sequence[Sequence[float]]
MOST_UNFINISHED = 64


@dataclass(eq=False)
class _UnnamedLoop:
    """One that passes no request, so that the step which it takes next must identify it."""

    # (index, total)
    next_step: tuple[int, int]
    # On `_clock`.
    first_seen: int
    last_seen: int = 0
    request: Request = field(default_factory=Request)
    # The generator that took its last step, if one did. That tells it from others which wait for the same step.
    generator: FrameType | None = None
    # It may have been taken for another, and so keeps no history.
    is_confused: bool = False


_clock = count()
_unfinished: ContextVar[tuple[_UnnamedLoop, ...]] = ContextVar("unfinished loops", default=())


@contextmanager
def denoising_step(
    index: int,
    total: int,
    *,
    sigmas: Sigmas | None = None,
    scheduler: Any = None,
    request: Request | None = None,
    branch: Hashable = None,
) -> Iterator[None]:
    """For a loop of your own: denoisers called inside are at step `index`, from 0, of `total`.

    `sigmas` are the loop's `total + 1` noise levels, or a row of them for each of the denoiser's outputs. Give them if
    each step adds the output times the change in level, as Euler's does: the step cache then corrects its predictions.
    If a `scheduler` in diffusers' style takes the steps, its last `total`, give that instead.
    Each thread, task or generator may run a loop. Loops that take turns in any other way each pass a `dqc.Request()`.
    With one, a step may be entered once for each `branch` of guidance, in any order.
    """
    if scheduler is None:
        levels = None if sigmas is None else _levels(sigmas, index, total)
        step = Step(index, total, index, functools.partial(_euler_samplers, levels, total), branch)
    else:
        places = _places(scheduler, sigmas, index, total)
        name = stochastic_sampler(scheduler, {})
        step = Step(index, total, index, lambda: [sampler_of(scheduler, places)], branch, name)
    caller = sys._getframe(2)  # Past contextlib's.
    generator = caller if caller.f_code.co_flags & inspect.CO_GENERATOR else None
    with _named(request, step, generator) as request, request.running():
        request.advance(step)
        yield


def _levels(sigmas: Sigmas, index: int, total: int) -> tuple[tuple[float, ...], ...]:
    on_host = sigmas.cpu() if isinstance(sigmas, torch.Tensor) else sigmas  # Macs' GPUs have no float64.
    rows = torch.atleast_2d(torch.as_tensor(on_host, dtype=torch.float64, device="cpu"))
    if rows.shape[1:] != (total + 1,) or not 0 <= index < total:
        raise DqcError(
            f"Step {index} of {total} cannot be found in sigmas of shape {list(rows.shape)}. Count from 0, and give "
            f"{total + 1} levels: the one before each step, and the one after the last."
        )
    return tuple(map(tuple, rows.tolist()))


@functools.lru_cache(maxsize=16)
def _euler_samplers(levels: tuple[tuple[float, ...], ...] | None, total: int) -> list[Sampler]:
    return [Sampler.euler(row) for row in levels] if levels else [Sampler.unknown(total)]


def _places(scheduler: Any, sigmas: Sigmas | None, index: int, total: int) -> range:
    if sigmas is not None:
        raise DqcError("denoising_step got both sigmas and a scheduler. Give the one that takes the steps.")
    count = 0 if scheduler.timesteps is None else len(scheduler.timesteps)
    if not 0 <= index < total <= count:
        raise DqcError(
            f"Step {index} of {total} cannot be found in a scheduler with {count} timesteps. "
            "Call its set_timesteps first, and count from 0."
        )
    return range(count - total, count)


@contextmanager
def _named(request: Request | None, step: Step, generator: FrameType | None) -> Iterator[Request]:
    if request:
        yield request
        return
    loop = _take_unnamed(step, generator)
    yield loop.request
    if step.index >= step.total - 1:  # Those that took no step during all of this loop were given up.
        _unfinished.set(tuple(other for other in _unfinished.get() if other.last_seen > loop.first_seen))
        return
    loop.next_step, loop.last_seen, loop.generator = (step.index + 1, step.total), next(_clock), generator
    loops = *_unfinished.get(), loop
    if loop.is_confused or len(loops) > MOST_UNFINISHED:
        _confuse([loop] if len(loops) <= MOST_UNFINISHED else loops)
    _unfinished.set(loops[-MOST_UNFINISHED:])


def _take_unnamed(step: Step, generator: FrameType | None) -> _UnnamedLoop:
    waiting = [loop for loop in _unfinished.get() if loop.next_step == (step.index, step.total)]
    waiting = [loop for loop in waiting if generator and loop.generator is generator] or waiting
    if not waiting:
        return _UnnamedLoop((step.index, step.total), first_seen=next(_clock))
    if len(waiting) > 1:
        _confuse(waiting)
    _unfinished.set(tuple(loop for loop in _unfinished.get() if loop is not waiting[-1]))
    return waiting[-1]


def _confuse(loops: Sequence[_UnnamedLoop]) -> None:
    for loop in loops:
        if loop.request.history:
            warn_once(
                "Two unfinished loops in one thread wait for the same step, so the step cache cannot tell them apart, "
                "and computes the rest of their steps. Give each a dqc.Request(), and pass that to dqc.denoising_step."
            )
        loop.is_confused = True
        loop.request.history.clear()
