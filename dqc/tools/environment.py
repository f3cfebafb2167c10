"""The software and hardware that a measurement depends on."""

from __future__ import annotations

import os
import platform
from importlib import import_module

import torch

from dqc.backends import hardware


def describe_environment(device: torch.device) -> dict[str, str]:
    versions = {name: str(import_module(name).__version__) for name in ("dqc", "torch", "diffusers", "transformers")}
    facts = {
        **versions,
        "python": platform.python_version(),
        "hardware": hardware.describe(device),
        "attention": os.environ.get("DIFFUSERS_ATTN_BACKEND", "native"),
    }
    if device.type == "cuda":
        facts["cuda"] = f"{torch.version.cuda}, FP32 matmul precision {torch.get_float32_matmul_precision()}"
    return facts
