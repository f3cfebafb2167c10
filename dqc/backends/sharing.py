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

from dqc.quant_methods import Quantized, Scheme

T = TypeVar("T")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Empty, or one (weak reference to the input, key, the layers that have read it, result).
        self.last: list[tuple[weakref.ref[Tensor], tuple[Any, ...], list[int], Any]] = []


_thread = _ThisThread()


def once(quantize: Callable[[Tensor, Scheme], T], x: Tensor, scheme: Scheme, weight: Quantized) -> T:
    """`quantize(x, scheme)`, which must be a backend's method. The result is shared, so it must not be changed."""
    # A static scheme's scale belongs to one layer.
    if torch.compiler.is_compiling() or type(scheme) is not Scheme or type(x) is not Tensor or x.is_inference():
        return quantize(x, scheme)
    # Each layer makes its own two-dimensional view of the input.
    owner, last, reader = x if x._base is None else x._base, _thread.last, weight.scales.data_ptr()
    stream = None if x.is_cpu else torch.accelerator.current_stream(x.get_device())
    key = x.data_ptr(), x._version, x.shape, x.stride(), x.dtype, stream, quantize.__func__, scheme  # type: ignore[attr-defined]
    for source, known, readers, result in last:
        # A layer that comes again begins a new pass, so even a write that counts no version cannot outlast one.
        if source() is owner and known == key and reader not in readers:
            readers.append(reader)
            return result
    result = None
    last.clear()  # First, so that two results are never held at once.
    result = quantize(x, scheme)
    last.append((weakref.ref(owner, lambda _: last.clear()), key, [reader], result))
    return result
