"""A denoising loop of the user's own, as a host of requests."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.errors import DqcError, warn_once
from dqc.models.request import NoiseLevel, Request, Step

Sigmas = Tensor | Sequence[float] | Sequence[Sequence[float]]
MOST_UNFINISHED = 1024


class _UnnamedLoop(NamedTuple):
    """One that passes no request, so that only the step which it takes next can identify it."""

    request: Request
    # (index, total)
    next_step: tuple[int, int]
    # On `_clock`.
    first_seen: int
    last_seen: int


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
        _keep_unnamed(loop._replace(next_step=(step.index + 1, step.total), last_seen=next(_clock)))
    else:  # Those that took no step during all of this loop were given up.
        _unfinished.set(tuple(other for other in _unfinished.get() if other.last_seen > loop.first_seen))


def _take_unnamed(step: Step) -> _UnnamedLoop:
    for loop in reversed(_unfinished.get()):
        if loop.next_step == (step.index, step.total):
            _unfinished.set(tuple(other for other in _unfinished.get() if other is not loop))
            return loop
    return _UnnamedLoop(Request(), (step.index, step.total), first_seen=next(_clock), last_seen=0)


def _keep_unnamed(loop: _UnnamedLoop) -> None:
    twins = [other for other in _unfinished.get() if other.next_step == loop.next_step]
    if twins and loop.request.history:
        warn_once(
            "Two loops in one thread wait for the same step, so the step cache cannot tell them apart, and computes "
            "it. Give each loop a dqc.Request(), and pass that to dqc.denoising_step."
        )
    for twin in twins:
        twin.request.history.clear()
        loop.request.history.clear()
    _unfinished.set((*_unfinished.get(), loop)[-MOST_UNFINISHED:])
