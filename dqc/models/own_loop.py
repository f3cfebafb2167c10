"""A denoising loop of the user's own, as a host of requests."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from dqc.errors import DqcError, warn_once
from dqc.models.request import NoiseLevel, Request, Step

Sigmas = Tensor | Sequence[float] | Sequence[Sequence[float]]
MOST_UNFINISHED = 1024


@dataclass(eq=False)
class _UnnamedLoop:
    """One that passes no request, so that only the step which it takes next can identify it."""

    # (index, total)
    next_step: tuple[int, int]
    # On `_clock`.
    first_seen: int
    last_seen: int = 0
    request: Request = field(default_factory=Request)
    # Once it has waited for the same step as another, it may be either, and keeps no history.
    is_confused: bool = False


_clock = count()
_unfinished: ContextVar[tuple[_UnnamedLoop, ...]] = ContextVar("unfinished loops", default=())


@contextmanager
def denoising_step(
    index: int, total: int, *, sigmas: Sigmas | None = None, request: Request | None = None, branch: Hashable = None
) -> Iterator[None]:
    """For a loop of your own: denoisers called inside are at step `index`, from 0, of `total`.

    `sigmas` are the loop's `total + 1` noise levels, or a row of them for each of the denoiser's outputs. Give them if
    each step adds the output times the change in level, as Euler's does: the step cache then corrects its predictions.
    Loops that take turns in one thread, or that move between threads, each pass a `dqc.Request()` of their own. With
    one, a step may be entered once for each `branch` of guidance, in any order.
    """
    step = Step(index, total, index, _noise_levels(sigmas, index, total), branch)
    with _named(request, step) as request, request.running():
        request.advance(step)
        yield


def _noise_levels(sigmas: Sigmas | None, index: int, total: int) -> tuple[NoiseLevel, ...]:
    if sigmas is None:
        return (NoiseLevel(index),)
    rows = torch.atleast_2d(torch.as_tensor(sigmas, dtype=torch.float64))
    if rows.shape[1:] != (total + 1,) or not 0 <= index < total:
        raise DqcError(
            f"Step {index} of {total} cannot be found in sigmas of shape {list(rows.shape)}. Count from 0, and give "
            f"{total + 1} levels: the one before each step, and the one after the last."
        )
    return tuple(NoiseLevel(now, abs(now - after)) for now, after in rows[:, index : index + 2].tolist())


@contextmanager
def _named(request: Request | None, step: Step) -> Iterator[Request]:
    if request:
        yield request
        return
    loop = _take_unnamed(step)
    yield loop.request
    if step.index < step.total - 1:
        loop.next_step, loop.last_seen = (step.index + 1, step.total), next(_clock)
        _keep_unnamed(loop)
    else:  # Those that took no step during all of this loop were given up.
        _unfinished.set(tuple(other for other in _unfinished.get() if other.last_seen > loop.first_seen))


def _take_unnamed(step: Step) -> _UnnamedLoop:
    for loop in reversed(_unfinished.get()):
        if loop.next_step == (step.index, step.total):
            _unfinished.set(tuple(other for other in _unfinished.get() if other is not loop))
            return loop
    return _UnnamedLoop((step.index, step.total), first_seen=next(_clock))


def _keep_unnamed(loop: _UnnamedLoop) -> None:
    loops = (*_unfinished.get(), loop)[-MOST_UNFINISHED:]
    twins = [other for other in loops if other.next_step == loop.next_step]
    if len(twins) > 1 or loop.is_confused:
        if loop.request.history:
            warn_once(
                "Two unfinished loops in one thread wait for the same step, so the step cache cannot tell them apart, "
                "and computes the rest of their steps. Give each a dqc.Request(), and pass that to dqc.denoising_step."
            )
        for twin in twins:
            twin.is_confused = True
            twin.request.history.clear()
    _unfinished.set(loops)
