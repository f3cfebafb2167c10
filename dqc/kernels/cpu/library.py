"""Build the C++ files beside this one, once for each machine, and call into them."""

from __future__ import annotations

import ctypes
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from dqc.errors import RunError, first_line
from dqc.io.cache import Cache

logger = logging.getLogger(__name__)

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")}
# For each of those, the CPU's feature that brings VNNI to vectors of that width, and its flag.
VNNI = {"AVX2": ("avx_vnni", "-mavxvnni"), "AVX512": ("avx512_vnni", "-mavx512vnni")}
# Nothing is fused unless a kernel asks, so that each rounds as its torch twin does.
FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", "-fno-trapping-math")
# Each part is built when it is first needed.
PARTS = {
    "matmul": ("int8_rows.cpp", "matmul.cpp", "shortcut.cpp"),
    "convolution": ("pixels.cpp", "convolution.cpp"),
    "trellis": ("trellis_search.cpp", "trellis_decode.cpp"),
}
# Of libraries that other versions of dqc built.
KEPT_BYTES = 20 * 10**6


def obstacle(part: str = "matmul") -> str | None:
    """Why the kernels cannot run here, or None. The first call may build them, which takes a few seconds."""
    library = _library(part)
    return library if isinstance(library, str) else None


def vnni_flag() -> str | None:
    """None if this CPU has no VNNI. Only convolutions are built with it: matmuls have oneDNN's."""
    feature, flag = VNNI.get(torch.backends.cpu.get_cpu_capability(), ("", None))
    return flag if torch.cpu.get_capabilities().get(feature) else None


def call(name: str, *arguments: Tensor | ctypes.Structure | int | None, part: str = "matmul") -> None:
    """Tensors must be contiguous. Every kernel takes the number of threads last."""
    words = [
        value if type(value) is int else address(value) if isinstance(value, Tensor) else _word(value)
        for value in arguments
    ]
    if _function(name, part, len(words) + 1)(*words, torch.get_num_threads()):
        raise MemoryError(f"{name} found no memory for its scratch space")


def address(tensor: Tensor) -> int:
    """Reading another device's memory would kill the process."""
    if not tensor.is_cpu:
        raise RuntimeError(f"The input is on the CPU, but a weight is on {tensor.device}. Move both to one device.")
    return tensor.data_ptr()


def _word(value: ctypes.Structure | int | None) -> int:
    return ctypes.addressof(value) if isinstance(value, ctypes.Structure) else int(value or 0)


def _function(name: str, part: str, count: int) -> Callable[..., int]:
    library = _library(part)
    if isinstance(library, str):
        raise RunError(f"dqc's CPU kernels are not available: each {library}.")
    function = getattr(library, name)
    if function.argtypes is None:  # On x86-64, pointers and 64-bit integers are passed alike.
        function.argtypes = [ctypes.c_int64] * count
    return function


@cache
def _library(part: str) -> ctypes.CDLL | str:
    instructions = INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if instructions is None or sys.platform != "linux":
        return "needs Linux on an x86 CPU with AVX2"
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *instructions]
    if part == "convolution" and (flag := vnni_flag()):
        command.append(flag)
    try:
        return _open_or_build(part, command)
    except subprocess.CalledProcessError as error:
        return f"needs a working C++ compiler with OpenMP, such as g++ ({first_line(Exception(error.stderr))})"
    except OSError as error:
        return f"needs a C++ compiler such as g++, and a DQC_CACHE folder from which it may load code ({error})"


def _open_or_build(part: str, command: list[str]) -> ctypes.CDLL:
    """Opening a truncated library kills the process, so a kept one must pass its checksum first."""
    libraries = Cache.named("kernels")
    entry = libraries.entry(part, command)
    with libraries.locked():
        if entry.read() is not None:
            return ctypes.CDLL(str(entry.path))
        with tempfile.TemporaryDirectory() as folder:
            built, sources = Path(folder, f"{part}.so"), (Path(__file__).with_name(name) for name in PARTS[part])
            subprocess.run([*command, *sources, "-o", built], check=True, capture_output=True, text=True)
            try:
                entry.write(built.read_bytes())
            except RunError as error:
                logger.warning("%s Until then, each start builds the CPU kernels again.", error)
                return ctypes.CDLL(str(built))
        libraries.prune([entry], KEPT_BYTES)
        return ctypes.CDLL(str(entry.path))
