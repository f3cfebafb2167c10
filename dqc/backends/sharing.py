"""Quantize an input once for all the layers that read it in a row, as Q, K and V do.

Each thread keeps its last result. Another layer may reuse it while the input is the same memory, at the same version,
on the same stream. Tensors made in inference mode count no versions, so a change in place would go unseen, and they
are never shared. Compiled graphs share through common subexpression elimination instead.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dqc.quant_methods import Quantized, Scheme

T = TypeVar("T")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The input's id -> (key, the layers that have read it, result, a weak reference). It has one entry at most.
        self.last: dict[int, tuple[tuple[Any, ...], list[int], Any, weakref.ref[Tensor]]] = {}
        last = self.last
        self.forget = lambda dead_input: last.clear()  # The input may die in another thread.


_thread = _ThisThread()


def once(quantize: Callable[[Tensor, Scheme], T], x: Tensor, scheme: Scheme, weight: Quantized) -> T:
    """`quantize(x, scheme)`, which must be a backend's method. The result is shared, so it must not be changed."""
    # A static scheme's scale belongs to one layer.
    if is_dynamo_compiling() or type(scheme) is not Scheme or type(x) is not Tensor or x.is_inference():
        return quantize(x, scheme)
    last, reader, owner = _thread.last, weight.scales.data_ptr(), x._base
    owner = x if owner is None else owner  # Each layer makes its own two-dimensional view of the input.
    stream = None if x.is_cpu else torch.accelerator.current_stream(x.get_device())
    key = x.data_ptr(), x._version, x.shape, x.stride(), x.dtype, stream, quantize.__func__, scheme  # type: ignore[attr-defined]
    # A layer that comes again begins a new pass, so even a write that counts no version cannot outlast one.
    if (entry := last.get(id(owner))) and reader not in entry[1] and entry[0] == key:
        entry[1].append(reader)
        return entry[2]
    entry = None
    last.clear()  # First, so that two results are never held at once.
    result = quantize(x, scheme)
    last[id(owner)] = key, [reader], result, weakref.ref(owner, _thread.forget)
    return result
