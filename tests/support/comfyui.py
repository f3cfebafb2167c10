"""Real ComfyUI, in this process and on the CPU, with no server.

It is GPL and on no registry, so `COMFYUI` names a checkout, whose requirements must be importable. Tests that use it
are marked `sweep`.
"""

import os
import sys
from functools import cache
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

needs_comfyui = [
    pytest.mark.sweep,
    pytest.mark.skipif(not os.environ.get("COMFYUI"), reason="COMFYUI names no checkout of ComfyUI"),
]


@cache
def start():
    """The `comfy` package, with `sd` and all that it imports. Denoisers compute in FP32."""
    sys.path.append(os.environ["COMFYUI"])  # Last, because it has a `tests` of its own.
    arguments = import_module("comfy.cli_args").args
    arguments.cpu = arguments.fp32_unet = True
    import_module("comfy.sd")
    return sys.modules["comfy"]


def open_denoiser(file, sizes=None, **model_options):
    """As the Load Diffusion Model node does. `sizes` replace those that ComfyUI fixes for the family."""
    comfy = start()
    detect = comfy.model_detection.model_config_from_unet

    def detect_and_shrink(*arguments, **options):
        if config := detect(*arguments, **options):
            config.unet_config.update(sizes or {})
        return config

    with patch.object(comfy.model_detection, "model_config_from_unet", detect_and_shrink):
        return comfy.sd.load_diffusion_model(str(file), model_options=model_options)


def run_denoiser(patcher, forward):
    """`forward(model)`, in the mode that nodes run in."""
    start().model_management.load_models_gpu([patcher])
    with torch.inference_mode():
        return forward(patcher.model.diffusion_model)
