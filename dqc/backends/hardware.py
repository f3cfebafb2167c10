"""What this machine's processors can do."""

from __future__ import annotations

import os

import torch

from dqc.errors import DqcError, first_line
from dqc.kernels.probation import triton_version as triton_version
from dqc.quant_methods import QuantSpec

# These cap the instructions that torch's CPU libraries use, and so change which backend is right.
ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")


def _cpu_has(*features: str) -> bool:
    return any(torch.cpu.get_capabilities().get(feature) for feature in features)


def _is_onednn_capped() -> bool:
    """Below both VNNI and BF16."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE")


def cpu_has_int8_dot() -> bool:
    """Without VNNI, x86 sums INT8 products in 16 bits, and oneDNN saturates silently."""
    return _cpu_has("avx512_vnni", "avx_vnni", "amx_int8") and not _is_onednn_capped()


def cpu_has_bf16() -> bool:
    return _cpu_has("avx512_bf16", "amx_bf16", "bf16") and not _is_onednn_capped()


def require_dtypes_of(spec: QuantSpec, device: torch.device) -> None:
    """Under older torches, Macs have no FP8 dtype, and so cannot even emulate such a format."""
    if not spec.weights.holds_fp8:
        return
    try:
        torch.zeros(1, device=device).to(torch.float8_e4m3fn)
    except (TypeError, NotImplementedError) as error:
        raise DqcError(
            f"{spec.method} is stored in FP8, which this torch lacks on {device}. Use int8 or w4a8, or upgrade torch."
        ) from error


def cuda_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for anything but an NVIDIA card, ROCm's "cuda" devices included."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def is_geforce(device: torch.device) -> bool:
    """These multiply FP8 at half their rate for INT8, whereas other NVIDIA cards have one rate for both."""
    return device.type == "cuda" and torch.cuda.is_available() and "GeForce" in describe(device)


def fastest_float(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, unless the device would multiply it more slowly than FP32."""
    is_emulated = device.type == "cpu" and not (dtype == torch.bfloat16 and cpu_has_bf16())
    return torch.float32 if is_emulated else dtype


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def parse_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in, as tensors on it report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DqcError(f"The device {device} cannot be used ({first_line(error)}). Try {best_device()}.") from error


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    caps = [f"{name}={os.environ[name]}" for name in ISA_VARIABLES if name in os.environ]
    name = torch.cpu.get_capabilities().get("cpu_name", "unknown CPU")
    return ", ".join([name, torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} threads", *caps])
