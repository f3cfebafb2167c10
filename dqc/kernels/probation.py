"""Try a kernel for the first time, so that one which hangs or poisons the device costs one start and not all of them.

Nothing can be recorded after such a fault, so a mark goes on disk before the trial, and is removed after it. A mark
that a later start finds means that the trial never ended, and the kernel is left out.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from dqc.errors import RunError, first_line
from dqc.io.cache import Cache, Entry

UNFINISHED = "an earlier start hung or crashed while trying it (`dqc doctor --retry` gives it another chance)"


class Fault(NamedTuple):
    text: str
    # A wrong result would be wrong again. An exception may have a cause that passes, such as a missing compiler.
    is_lasting: bool


class _DeviceLostError(RunError):
    kernel: str


class _ThisThread(threading.local):
    # Of the innermost trial. A backend's check may start that of a kernel which it uses.
    mark: Entry | None = None


_thread = _ThisThread()


def fault_of(kernel: str, device: torch.device, check: Callable[[], str | None]) -> Fault | None:
    """`check` runs the kernel, and says what is wrong with its result. Running out of memory is no kernel's fault."""
    if device.type == "cpu":
        return _attempt(kernel, device, check)
    synchronize(device)  # What was queued before is not this kernel's doing.
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    mark = Cache.named("probation").entry(kernel, card, versions(device))
    with paused(), mark.locked():  # The lock tells a dead process's mark from a live one's.
        if mark.read() is not None:
            return Fault(UNFINISHED, is_lasting=False)
        outer, _thread.mark = _thread.mark, mark
        _leave(mark)
        try:
            return _attempt(kernel, device, check)
        except _DeviceLostError as error:
            if error.kernel != kernel:  # A kernel that this one uses is to blame, and has its own mark.
                mark.remove()
            raise
        finally:
            _thread.mark = outer
            if _is_usable(device):
                mark.remove()


@contextmanager
def paused() -> Iterator[None]:
    """Around long work on the host, such as compiling, so that a process killed meanwhile blames no kernel."""
    mark, _thread.mark = _thread.mark, None
    if mark:
        mark.remove()
    try:
        yield
    finally:
        _thread.mark = mark
        if mark:
            _leave(mark)


def pardon_all() -> None:
    Cache.named("probation").prune(limit=0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _attempt(kernel: str, device: torch.device, check: Callable[[], str | None]) -> Fault | None:
    try:
        text = check()
        synchronize(device)
    except (torch.OutOfMemoryError, _DeviceLostError):
        raise
    except Exception as error:  # Drivers and compilers raise anything.
        if not _is_usable(device):
            lost = _DeviceLostError(
                f"The kernel {kernel} left {device} unusable for this process ({first_line(error)}). "
                "Start again, and dqc will leave that kernel out."
            )
            lost.kernel = kernel
            raise lost from error
        return Fault(f"it raised {type(error).__name__}: {first_line(error)}", is_lasting=False)
    return None if text is None else Fault(text, is_lasting=True)


def _is_usable(device: torch.device) -> bool:
    """After some errors, such as an illegal address, CUDA fails every later call of the process."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def _leave(mark: Entry) -> None:
    with suppress(RunError):  # The race warns of a cache that cannot be written.
        mark.write(b"on trial")


def versions(device: torch.device) -> dict[str, str | None]:
    """The software beneath a kernel. What was learned of the kernel holds only until one of these changes."""
    if device.type != "cuda":
        return {"torch": torch.__version__}
    return {"torch": torch.__version__, "triton": triton_version(), "driver": driver_version()}


@cache
def triton_version() -> str | None:
    """None without a Triton that imports."""
    try:
        return import_module("triton").__version__
    except ImportError:
        return None


@cache
def driver_version() -> str | None:
    """None without NVIDIA's driver, as on ROCm."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return None
