"""Build the C++ files beside this one, once for each machine, and call into them."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from dqc.errors import RunError, first_line
from dqc.io.cache import cache_folder

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")}
# Nothing is fused unless a kernel asks, so that each rounds as its torch twin does.
FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", "-fno-trapping-math")


def obstacle() -> str | None:
    """Why the kernels cannot run here, or None. The first call may build them, which takes a few seconds."""
    library = _library()
    return library if isinstance(library, str) else None


def call(name: str, *arguments: Tensor | ctypes.Structure | int) -> None:
    """Tensors must be contiguous. Every kernel takes the number of threads last."""
    library = _library()
    if isinstance(library, str):
        raise RunError(f"dqc's CPU kernels are not available: each {library}.")
    if getattr(library, name)(*map(_as_c, arguments), ctypes.c_int64(torch.get_num_threads())):
        raise MemoryError(f"{name} found no memory for its scratch space")


def _as_c(value: Tensor | ctypes.Structure | int) -> object:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.byref(value)


@cache
def _library() -> ctypes.CDLL | str:
    instructions = INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if instructions is None or sys.platform != "linux":
        return "needs Linux on an x86 CPU with AVX2"
    sources = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
    command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *instructions]
    digest = hashlib.sha256(repr(command).encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()
    built = cache_folder() / "kernels" / f"{digest[:32]}.so"
    try:
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as folder:
                files = [str(path) for path in sources if path.suffix == ".cpp"]
                subprocess.run([*command, *files, "-o", f"{folder}/new.so"], check=True, capture_output=True, text=True)
                os.replace(f"{folder}/new.so", built)
        return ctypes.CDLL(str(built))
    except subprocess.CalledProcessError as error:
        return f"needs a working C++ compiler with OpenMP, such as g++ ({first_line(Exception(error.stderr))})"
    except OSError as error:
        return f"needs a C++ compiler such as g++, and a DQC_CACHE folder to build in ({error})"
