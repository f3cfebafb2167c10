"""Check and time each convolution kernel at a decoder's shapes, and whole decodes, beside BF16. Weights are random."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial

import diffusers
import torch
from torch.nn import functional as F

import dqc
from benchmarks.gpu_check.failures import noting_failure
from benchmarks.gpu_check.kernels import _race
from benchmarks.gpu_check.results import Row
from dqc.backends import convolution
from dqc.backends.convolution.problem import ConvolutionProblem, Trial
from dqc.backends.hardware import best_device
from dqc.kernels.convolution import Operands
from dqc.quant_methods.rotation import GROUPS, group_for

# Over BF16 eager, for a whole decode.
TARGET = 2.0
# (channels, frames, height, width)
LAYERS = {"FLUX wide": (512, 1, 256, 256), "FLUX narrow": (128, 1, 1024, 1024), "Wan": (96, 4, 480, 832)}
TOY_LAYERS = {"toy": (16, 2, 6, 6)}
FLUX_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
# (class, config, latents)
DECODERS = {
    "FLUX, 1024 px": ("AutoencoderKL", FLUX_VAE, (1, 16, 128, 128)),
    "Wan, 480p × 17": ("AutoencoderKLWan", {}, (1, 16, 5, 60, 104)),
}
TOY_DECODERS = {"toy": ("AutoencoderKL", {"block_out_channels": (16,), "norm_num_groups": 4}, (1, 4, 6, 6))}


def layers(toy: bool) -> Iterator[Row]:
    device = best_device()
    for shape, (channels, frames, *sides) in (TOY_LAYERS if toy else LAYERS).items():
        taps, ones = (3 if frames > 1 else 1, 3, 3), (1, 1, 1)
        rotation = group_for(GROUPS[0], channels)
        problem = ConvolutionProblem(channels, channels, rotation, taps, ones, ones, 1, torch.bfloat16, device)
        x = torch.randn(1, frames + taps[0] - 1, *sides, channels, device=device, dtype=problem.dtype)
        weight = torch.randn(channels, *taps, channels, device=device, dtype=problem.dtype)
        codes, scales = weight.flatten(1).to(torch.int8), torch.ones(channels, 1, device=device)
        operands = Operands(x, codes, scales, None, rotation, problem.geometry._replace(before=(0, 1, 1)))
        dense, trial = partial(F.conv3d, x.movedim(-1, 1), weight.movedim(-1, 1), padding=(0, 1, 1)), Trial(problem)
        if frames == 1:
            dense = partial(F.conv2d, x[:, 0].movedim(-1, 1), weight[:, 0].movedim(-1, 1), padding=1)
        for kernel in convolution.contenders(problem):
            row: Row = {"shape": shape, "kernel": kernel.name}
            with noting_failure(row):
                row |= _race(dense, partial(kernel.convolve, operands))
                row["failure"] = trial.fault(kernel)
            yield row


def decodes(toy: bool) -> Iterator[Row]:
    for shape, (class_name, config, size) in (TOY_DECODERS if toy else DECODERS).items():
        row: Row = {"shape": shape, "kernel": "whole decode", "target": TARGET}
        with noting_failure(row):
            original = torch.nn.Module.to(
                getattr(diffusers, class_name)(**config), best_device(), torch.bfloat16
            ).eval()
            quantized, latents = copy.deepcopy(original), torch.randn(size).to(original.device, original.dtype)
            dqc.quantize(quantized, "int8")
            expected, actual = (vae.decode(latents).sample.float() for vae in (original, quantized))
            row["error"] = ((actual - expected).norm() / expected.norm()).item()
            row |= _race(partial(original.decode, latents), partial(quantized.decode, latents))
        yield row
