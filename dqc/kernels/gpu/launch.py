"""Launch a kernel on its tensors' device, with little Python on the way.

Triton works out on every call which compiled variant its arguments need, and that takes longer than a small kernel
runs. Here it does so once for each kind of call. Later calls of that kind go straight to the compiled kernel.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dqc.kernels import probation

Grid = tuple[int, ...]
Call = Callable[..., None]

# Each count of rows is a kind of call, and a server can meet any number of them.
MOST_KINDS = 4096
_PLAIN = frozenset({int, float, bool, str, type(None)})
_calls: dict[tuple[Any, ...], Call] = {}
# Held while compiling or timing. Neither is safe in two threads at once, and launches never wait for it.
preparing = threading.RLock()


class Card(NamedTuple):
    name: str
    # Such as 90.
    capability: int
    multiprocessors: int
    shared_bytes: int


class _Cards(dict[torch.device, Card]):
    def __missing__(self, device: torch.device) -> Card:
        card: Any = torch.cuda.get_device_properties(device)
        sizes = card.multi_processor_count, card.shared_memory_per_block_optin
        return self.setdefault(device, Card(card.name, 10 * card.major + card.minor, *sizes))


_cards = _Cards()


def card_of(device: torch.device) -> Card:
    return _cards[device]


def launch(kernel: Any, grid: Grid, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """As `kernel[grid](first, *arguments, **constants)`. Arguments are tensors, numbers, strings or None."""
    kind = (kernel.fn, grid, *constants, *constants.values(), *kinds_of(first, *arguments))
    run(kind, lambda *given: bind(kernel, grid, given, constants), first, *arguments)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def kinds_of(*arguments: Any) -> list[Any]:
    """Finer than what Triton specializes on, which is a pointer's dtype and alignment, and an integer's divisors."""
    return [a if type(a) in _PLAIN else (a.dtype, a.data_ptr() & 15) for a in arguments]


def run(kind: tuple[Any, ...], prepare: Callable[..., Call], *arguments: Any) -> None:
    """Call what `prepare(*arguments)` returned for the first call of this kind on the first argument's device.

    `kind` must tell apart all that `kinds_of` would. A launcher that knows what can vary has less to look at.
    """
    index = arguments[0].get_device()
    if index >= 0 and index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return run(kind, prepare, *arguments)
    if (call := _calls.get((kind, index))) is None:
        with preparing:
            if len(_calls) >= MOST_KINDS:
                _calls.clear()
            call = _calls[kind, index] = prepare(*arguments)
    return call(*arguments)


def bind(kernel: Any, grid: Grid, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Call:
    """Compile for arguments like these. The result holds none of them."""
    with probation.paused():
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        start = compiled.run  # Reading it builds Triton's launcher, in C.
    rest = [constants.get(parameter.name, parameter.default) for parameter in kernel.params[len(arguments) :]]
    device, index = arguments[0].device, arguments[0].get_device()
    stream_of, (x, y, z) = triton.runtime.driver.active.get_current_stream, (*grid, 1, 1)[:3]
    # As Inductor calls it: with no description of the launch, and none of the hooks that Triton's own profiler sets.
    settings = compiled.function, compiled.packed_metadata, None, None, None

    def call(*given: Any) -> None:
        start(x, y, z, stream_of(index), *settings, *given, *rest)

    if not compiled.metadata.global_scratch_size:
        return call
    # TMA descriptors need scratch memory. Triton keeps its allocator in a context variable, so the user's stays.
    context = contextvars.Context()
    context.run(triton.set_allocator, lambda size, *unused: torch.empty(size, dtype=torch.int8, device=device))
    return lambda *given: context.copy().run(call, *given)
