"""A driver for Triton whose launches run in the executor. Triton's compiler and launcher run unchanged."""

from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.backends.nvidia.compiler import CUDABackend

from tests.support.ptx import scheduler
from tests.support.ptx.faults import Fault
from tests.support.ptx.parser import parse

COMPILED_KERNELS = Path(__file__).parents[3] / ".pytest_cache" / "triton"
LARGEST_GRID = (2**31 - 1, 65535, 65535)


class Launch(NamedTuple):
    name: str
    ptx: str
    shared_bytes: int
    grid: tuple[int, int, int]


class Options(NamedTuple):
    # Warps take their turns from the last to the first.
    reverse_warps: bool = False
    # Run only so many blocks, from the grid's end.
    last_blocks: int | None = None
    # Changes the PTX before it runs.
    edit: Callable[[str], str] = str
    # Is given the kernel's name and its arguments.
    before_launch: Callable[[str, list], None] = lambda name, arguments: None


# A compiled kernel keeps the launch function that it first met, so that function looks here for the innermost driver.
_sessions = []


@contextmanager
def ptx_driver(capability, shared_bytes, options):
    """Yields the list of launches, which grows."""
    utils = SimpleNamespace(
        launch=_launch,
        build_signature_metadata=list,
        load_binary=_load,
        get_device_properties=lambda device: {"max_shared_mem": shared_bytes},
    )
    driver = SimpleNamespace(
        # Triton keeps compiled kernels by device number, so each card gets a number of its own.
        get_current_device=lambda: 1000 + capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=utils,
        launcher_cls=nvidia.CudaLauncher,
    )
    # The real driver takes these from a C module.
    annotations = {"PyKernelArg": lambda nested_tuple, type: type, "ARG_KERNEL": "passed", "ARG_CONSTEXPR": "constant"}
    launches = []
    _sessions.append((options, launches))
    try:
        with (
            mock.patch.object(type(triton.runtime.driver), "active", driver),
            mock.patch.multiple(nvidia, **annotations),
            _compiling_to_ptx(),
        ):
            yield launches
    finally:
        _sessions.pop()


@contextmanager
def _compiling_to_ptx():
    """The binary is the PTX itself, which saves running ptxas. Its own hash keeps it from anyone who wants a cubin."""
    with (
        mock.patch.object(CUDABackend, "make_cubin", lambda backend, ptx, *others: ptx.encode()),
        mock.patch.object(CUDABackend, "hash", lambda backend: f"ptx-{backend.target.arch}"),
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.cache.dir = str(COMPILED_KERNELS)
        triton.knobs.compilation.store_binary_only = True
        triton.knobs.compilation.disable_line_info = True
        yield


def _load(name, binary, shared_bytes, device):
    """The module, the function, its registers and spills, and the most threads that it may have."""
    return None, (name, binary.decode(), shared_bytes), 0, 0, 1024


def _launch(x, y, z, stream, function, *others):
    *_, scratch, profile_scratch, annotations, _, given = others
    options, launches = _sessions[-1]
    launch = Launch(*function, grid=(x, y, z))
    arguments = [argument for argument, role in zip(given, annotations, strict=True) if role == "passed"]
    if any(size > largest for size, largest in zip(launch.grid, LARGEST_GRID, strict=True)):
        raise Fault(f"a grid of {launch.grid} is too large")
    options.before_launch(launch.name, arguments)
    launches.append(launch)
    program = parse(options.edit(launch.ptx))
    arguments += [scratch, profile_scratch]
    with torch._C.DisableTorchFunction():
        scheduler.run(program, launch.grid, launch.shared_bytes, arguments, options.reverse_warps, options.last_blocks)
