"""The software beneath a kernel. What was learned of a kernel holds only until one of these changes."""

from __future__ import annotations

from functools import cache
from importlib import import_module

import torch


def versions(device: torch.device) -> dict[str, str | None]:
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
