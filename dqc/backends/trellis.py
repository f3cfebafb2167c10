"""Backends for trellis-coded weights: each decodes the weight to INT8, and hands it to a backend for INT8.

The trellis operators get each device's kernels here, once those have matched their torch twins there bit for bit.
"""

from __future__ import annotations

import logging
import threading
from dataclasses import replace
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dqc.backends import cpu, torch_cuda, triton_cuda, vllm_cutlass
from dqc.backends.base import Backend, Problem, once
from dqc.backends.refusals import Cause, Refusal, triton_refusal
from dqc.errors import warn_once
from dqc.kernels import probation
from dqc.kernels.cpu import launchers, library
from dqc.quant_methods import Quantized, Scheme
from dqc.quant_methods.trellis import search_in_torch, trellis_search
from dqc.quant_methods.trellis_code import RING, TrellisCode, decode_in_torch, trellis_decode

logger = logging.getLogger(__name__)

_DEVICES = ("cpu", "cuda")


class Decoding(Backend):
    def __init__(self, int8_backend: Backend) -> None:
        self.int8_backend = int8_backend
        self.name, self.native = f"trellis_{int8_backend.name}", int8_backend.native

    def refusal(self, problem: Problem) -> Refusal | None:
        spec = problem.spec
        if spec.weights.trellis is None:
            return Refusal(Cause.FORMAT, "needs trellis-coded weights")
        decoded = replace(problem, spec=replace(spec, weights=spec.weights.decoded))
        return self.int8_backend.refusal(decoded) or self.decoder_refusal(problem.device)

    def decoder_refusal(self, device: torch.device) -> Refusal | None:
        return Refusal(Cause.MACHINE, why) if (why := obstacle(device)) else None

    def quantize(self, x: Tensor, scheme: Scheme) -> Quantized:
        return self.int8_backend.quantize(x, scheme)

    def rotate(self, x: Tensor, rotation: int) -> Tensor:
        return self.int8_backend.rotate(x, rotation)

    def warm_up_rows(self) -> tuple[int, ...]:
        return self.int8_backend.warm_up_rows()

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        assert weight.scheme.trellis is not None
        values = decode_for_one_matmul(weight.scheme.trellis, weight)
        decoded = Quantized(weight.scheme.decoded, values, weight.scales, weight.columns)
        return self.int8_backend.linear(x, activations, decoded, bias)


class PlainDecoding(Decoding):
    """Where dqc's decoder cannot run. Plain torch decodes the weight for each call, which outweighs the matmul."""

    def __init__(self, int8_backend: Backend) -> None:
        self.int8_backend = int8_backend
        self.name, self.native = f"trellis_plain_{int8_backend.name}", False

    def decoder_refusal(self, device: torch.device) -> Refusal | None:
        return None if obstacle(device) else Refusal(Cause.DEVICE, "is for machines without dqc's decoding kernel")


class TritonDecoding(Decoding):
    """For a few rows, it decodes inside the matmul instead."""

    def linear(self, x: Tensor, activations: Scheme | None, weight: Quantized, bias: Tensor | None) -> Tensor:
        from dqc.kernels.gpu.trellis import FEW_ROWS, covers, triton_trellis_matmul

        if not (covers(weight.columns) and guard_or_false(x.shape[0] <= FEW_ROWS)):
            return super().linear(x, activations, weight, bias)
        code = weight.scheme.trellis
        assert code is not None
        inputs = activations and once(self.int8_backend.quantize, x, activations, weight)
        codes, scales = (inputs.codes, inputs.scales) if inputs else (x, None)
        levels = code.levels(x.device)
        return triton_trellis_matmul(codes, scales, weight.codes, weight.scales, levels, bias, code.bits, x.dtype)


# In the order that they are expected to win.
BACKENDS = (
    Decoding(vllm_cutlass.VllmCutlass()),
    TritonDecoding(triton_cuda.TRITON_INT8),
    TritonDecoding(triton_cuda.OVERLAPPED_INT8),
    TritonDecoding(triton_cuda.PERSISTENT_INT8),
    Decoding(torch_cuda.IntMm()),
    TritonDecoding(triton_cuda.TritonUnpacking()),
    Decoding(cpu.CpuVnni()),
    Decoding(cpu.CpuInt16()),
    Decoding(cpu.CpuFloat()),
    PlainDecoding(torch_cuda.IntMm()),
    PlainDecoding(cpu.CpuVnni()),
)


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
    return library.obstacle("trellis") if device.type == "cpu" else triton_refusal(device, (8, 0))


def _kernels(device: torch.device, bits: int) -> ModuleType | str:
    """The module with the device's `search` and `decode_into`, or why it has none."""
    module = launchers.__name__ if device.type == "cpu" else "dqc.kernels.gpu.trellis"
    return obstacle(device) or _checked(module, device, bits)


@cache
def _checked(module: str, device: torch.device, bits: int) -> ModuleType | str:
    """The reference backend decodes with these kernels too, so its own check could not see a fault in them."""

    def check() -> str | None:
        return None if _matches_twins(import_module(module), device, bits) else "it differs from plain torch"

    if fault := probation.fault_of("trellis", device, check):
        why = f"failed its check: {fault.text}"
        logger.warning("The %d-bit trellis kernel on %s %s. Plain torch does its work.", bits, device, why)
        return why
    return import_module(module)


def _matches_twins(kernels: ModuleType, device: torch.device, bits: int) -> bool:
    generator, host = torch.Generator().manual_seed(0), torch.device("cpu")

    def draw(low: int, high: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=dtype, device=host)

    levels, columns = TrellisCode(bits).levels(host), RING + 32
    weight = (
        draw(0, 256, 4, columns * bits // 8, dtype=torch.uint8),
        torch.arange(-2.0, 2, device=host)[:, None],
        levels,
    )
    decoded = torch.empty(4, columns, dtype=torch.int8, device=device)
    kernels.decode_into(decoded, weight[0].to(device), weight[1].to(device), levels.to(device), bits)
    targets, seams = draw(-1500, 1500, 5, 12, dtype=torch.int16), draw(0, 32, 5, dtype=torch.int16)
    found = kernels.search(targets.to(device), seams.to(device), levels.to(device), bits)
    return decoded.cpu().equal(decode_in_torch(*weight, bits, columns)) and found.cpu().equal(
        search_in_torch(targets, seams, levels, bits)
    )
