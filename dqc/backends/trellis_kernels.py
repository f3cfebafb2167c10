"""Give the trellis operators each device's kernels, once those have matched their torch twins there bit for bit."""

from __future__ import annotations

import logging
import threading
from functools import cache
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from dqc.backends.refusals import triton_refusal
from dqc.errors import warn_once
from dqc.kernels import probation
from dqc.kernels.cpu import library
from dqc.kernels.cpu import trellis as cpu_trellis
from dqc.quant_methods import Quantized
from dqc.quant_methods.trellis_code import RING, TrellisCode, decode_in_torch, trellis_decode
from dqc.quant_methods.viterbi import search_in_torch, trellis_search

logger = logging.getLogger(__name__)

_DEVICES = ("cpu", "cuda")


class Kernels(Protocol):
    def search(self, targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor: ...

    def decode_into(self, out: Tensor, codes: Tensor, scales: Tensor, levels: Tensor, bits: int) -> None: ...


class _Scratch(threading.local):
    """One buffer for each thread and device. Layers can share it only while one stream runs them in order."""

    def __init__(self) -> None:
        self._buffers: dict[torch.device, Tensor] = {}
        self._streams: dict[torch.device, object] = {}

    def take(self, rows: int, columns: int, device: torch.device) -> Tensor:
        stream, size = None if device.type == "cpu" else torch.accelerator.current_stream(device), rows * columns
        if device not in self._buffers or self._streams[device] != stream or len(self._buffers[device]) < size:
            self._buffers.pop(device, None)  # First, so that two are never held at once.
            self._buffers[device], self._streams[device] = torch.empty(size, dtype=torch.int8, device=device), stream
        return self._buffers[device][:size].view(rows, columns)


_scratch = _Scratch()


def decode_for_one_matmul(code: TrellisCode, weight: Quantized) -> Tensor:
    """The INT8 values, in memory that the next call overwrites."""
    device = weight.codes.device
    # A compiled or captured graph plans its own memory, and reuses it from one layer to the next.
    is_graph = torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    if is_graph or device.type not in _DEVICES or isinstance(kernels := _kernels(device, code.bits), str):
        return code.decode(weight.codes, weight.scales, weight.columns)
    out = _scratch.take(weight.rows, weight.columns, device)
    kernels.decode_into(out, weight.codes, weight.scales, code.levels(device), code.bits)
    return out


@trellis_decode.register_kernel(_DEVICES)
def _decode(codes: Tensor, scales: Tensor, levels: Tensor, bits: int, columns: int) -> Tensor:
    if isinstance(kernels := _kernels(codes.device, bits), str):
        return decode_in_torch(codes, scales, levels, bits, columns)
    out = levels.new_empty(len(codes), columns)
    kernels.decode_into(out, codes, scales, levels, bits)
    return out


@trellis_search.register_kernel(_DEVICES)
def _search(targets: Tensor, seams: Tensor | None, levels: Tensor, bits: int) -> Tensor:
    if isinstance(kernels := _kernels(targets.device, bits), str):
        warn_once(f"Trellis coding on {targets.device} runs in plain torch, many times slower: its kernel {kernels}.")
        return search_in_torch(targets, seams, levels, bits)
    return kernels.search(targets, seams, levels, bits)


def obstacle(device: torch.device) -> str | None:
    """Why the device has no trellis kernels, or None."""
    return library.obstacle(cpu_trellis.PART) if device.type == "cpu" else triton_refusal(device, (8, 0))


def _kernels(device: torch.device, bits: int) -> Kernels | str:
    """The device's kernels, or why it has none."""
    module = cpu_trellis.__name__ if device.type == "cpu" else "dqc.kernels.gpu.trellis"
    return obstacle(device) or _checked(module, device, bits)


@cache
def _checked(module: str, device: torch.device, bits: int) -> Kernels | str:
    """The reference backend decodes with these kernels too, so its own check could not see a fault in them."""

    def check() -> str | None:
        return None if _matches_twins(import_module(module), device, bits) else "it differs from plain torch"

    if fault := probation.fault_of("trellis", device, check):
        why = f"failed its check: {fault.text}"
        logger.warning("The %d-bit trellis kernel on %s %s. Plain torch does its work.", bits, device, why)
        return why
    return import_module(module)


def _matches_twins(kernels: Kernels, device: torch.device, bits: int) -> bool:
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")

    def draw(low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=dtype, device=cpu)

    levels, columns = TrellisCode(bits).levels(cpu), RING + 32
    weight = draw(0, 256, 4, columns * bits // 8, dtype=torch.uint8), torch.arange(-2.0, 2, device=cpu)[:, None], levels
    decoded = torch.empty(4, columns, dtype=torch.int8, device=device)
    kernels.decode_into(decoded, weight[0].to(device), weight[1].to(device), levels.to(device), bits)
    targets, seams = draw(-1500, 1500, 5, 12, dtype=torch.int16), draw(0, 32, 5, dtype=torch.int16)
    found = kernels.search(targets.to(device), seams.to(device), levels.to(device), bits)
    return decoded.cpu().equal(decode_in_torch(*weight, bits, columns)) and found.cpu().equal(
        search_in_torch(targets, seams, levels, bits)
    )
