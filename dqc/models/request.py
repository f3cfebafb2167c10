"""A request, and the denoising step that it is at.

Requests share a model, so the model can hold neither. A host writes them: diffusers' pipelines in `pipeline_hooks`, and
any other loop through `denoising_step`. Speed-ups only read them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from fasteners import ReaderWriterLock
from torch import nn

from dqc.errors import DqcError, warn_once
from dqc.models.sampler import Sampler

# The highest that a recipe may list.
MAX_STEP = 10_000


@dataclass(frozen=True)
class Step:
    # From 0, among the steps that really run: image-to-image skips the first ones, and `denoising_end` the last.
    index: int
    total: int
    # A second-order sampler has two timesteps in a step. This counts timesteps.
    position: int
    # Gives one for each of the denoiser's outputs, of which the last serves all that follow it. Few callers need them.
    samplers: Callable[[], Sequence[Sampler]]
    # Which of a step's calls this is, such as the unconditional one, if the host says.
    branch: Hashable = None
    # The sampler's name, if it draws new noise on every step.
    stochastic_sampler: str | None = None
    # Whether guidance combines several outputs, if the host says. Otherwise the denoiser's calls must show it.
    is_guided: bool | None = None

    def is_among(self, steps: Collection[int]) -> bool:
        """Negative steps count from the end."""
        return self.index in steps or self.index - self.total in steps


@dataclass(frozen=True)
class Rehearsal(Step):
    """A warm-up's step. It is always computed, and is in every list of steps or in none."""

    is_listed: bool = False

    def is_among(self, steps: Collection[int]) -> bool:
        return self.is_listed


class Request:
    """Tells one denoising loop from others that take turns with it: pass it to each `denoising_step`.

    While it is open as a context manager, `update_weights` waits.
    """

    def __init__(self) -> None:
        self.step: Step | None = None
        # What speed-ups remember of the present loop, each under a key of its own.
        self.history: dict[Any, Any] = {}
        self._weights_version = _weights.version
        self._holds = ExitStack()

    def __enter__(self) -> Self:
        self._holds.enter_context(_weights.lock.read_lock())
        return self

    def __exit__(self, *error: object) -> None:
        self.history.clear()  # A traceback would keep it alive.
        self._holds.close()

    def advance(self, step: Step) -> None:
        """A request may hold several loops, such as one for each chunk of a video."""
        if self.step is None or step.position < self.step.position or step.total != self.step.total:
            self.history.clear()
            self._weights_version = _weights.version
        if self._weights_version != _weights.version:
            raise DqcError(
                "update_weights ran between two steps of this loop, so its picture would be neither model's. "
                "Run the loop inside `with dqc.Request():`, and updates wait for it."
            )
        self.step = step

    def step_for(self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step | None:
        """The step that this call of a denoiser belongs to. A host that is not told of steps works it out here."""
        return self.step

    @contextmanager
    def running(self) -> Iterator[None]:
        """Denoisers that are called inside belong to this request."""
        token = current_request.set(self)
        try:
            with _weights.lock.read_lock():
                yield
        finally:
            current_request.reset(token)


class _Weights:
    """Those of all models, since a loop of the user's does not say which it calls."""

    lock = ReaderWriterLock(current_thread_functor=threading.get_ident)
    version = 0


_weights = _Weights()
current_request: ContextVar[Request | None] = ContextVar("request", default=None)


def step_of(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], otherwise: str) -> Step | None:
    """`otherwise` tells the user what happens if nothing says which step this is."""
    request = current_request.get()
    if (step := request.step_for(model, args, kwargs) if request else None) is None:
        warn_once(
            f"No pipeline's scheduler says which step {type(model).__name__} is at, so {otherwise}. "
            "Call it inside dqc.denoising_step(index, total)."
        )
    return step


@contextmanager
def rehearsal(is_listed: bool) -> Iterator[None]:
    request = Request()
    request.advance(Rehearsal(0, 1, 0, tuple, is_listed=is_listed))
    with request.running():
        yield


@contextmanager
def changing_weights() -> Iterator[None]:
    """Wait for the requests that are running, and keep new ones waiting."""
    if _weights.lock.is_reader():
        raise DqcError("Weights cannot change in the middle of a request. Update them after the pipeline has returned.")
    with _weights.lock.write_lock():
        _weights.version += 1
        yield
