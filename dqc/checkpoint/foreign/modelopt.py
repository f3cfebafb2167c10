"""Tell whether ModelOpt swizzled a model's NVFP4 scales, which it may do with no word in the config.

Swizzled scales have their plain shape whenever that is a multiple of 128×4. The only hint is a `quantization_config`
in the file's header, and ModelOpt also writes that when it merely pads the weights or adds per-layer metadata.
"""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from dqc.checkpoint.foreign import swizzle
from dqc.checkpoint.foreign.layers import quantized_layers
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.tensor_files import ReadableTensor, read_metadata
from dqc.models.classes import CONFIG_KEY
from dqc.quant_methods import METHODS, fp4

logger = logging.getLogger(__name__)

BLOCK = METHODS["nvfp4"].block_columns
SAMPLED_LAYERS = 16
# In standard deviations of what unrelated scales and codes would give.
CLEAR_EVIDENCE = 5.0


def has_swizzled_scales(tensors: Tensors) -> bool:
    layers = [
        (own["weight_codes"], own["weight_scale"])
        for own in quantized_layers(tensors).values()
        if {"weight_codes", "weight_scale", "weight_scale_2"} <= own.keys() and len(own["weight_codes"].shape) == 2
    ]
    for codes, scales in layers:
        plain = codes.shape[0], codes.shape[1] * 2 // BLOCK
        if scales.shape != plain or swizzle.swizzled_shape(*plain) != plain:
            return scales.shape == swizzle.swizzled_shape(*plain)
    # A file that is still on the hub is only being planned, and both answers give one plan.
    if not layers or not (path := layers[0][1].path).exists() or CONFIG_KEY not in read_metadata(path):
        return False
    sample = layers[:: -(-len(layers) // SAMPLED_LAYERS)]
    evidence = sum(_evidence_of_swizzling(*layer) for layer in sample) / len(sample) ** 0.5
    if abs(evidence) < CLEAR_EVIDENCE:
        logger.warning("The NVFP4 scales in %s are read as swizzled, which only its header suggests.", path)
    return evidence > -CLEAR_EVIDENCE


def _evidence_of_swizzling(codes: ReadableTensor, scales: ReadableTensor) -> float:
    """A block with an outlier has a large scale and otherwise small codes, so in the true order the two oppose."""
    sizes = fp4.E2M1.decode(codes.rows(0, swizzle.TILE_ROWS)).abs().view(swizzle.TILE_ROWS, -1, BLOCK).mean(2)
    stored = scales.rows(0, swizzle.TILE_ROWS)

    def agreement(candidate: Tensor) -> float:
        logs = candidate.float().clamp_min(2.0**-9).log()
        logs = logs - logs.mean(0) - logs.mean(1, keepdim=True)  # Whole rows and columns differ in size, too.
        return float(torch.stack([logs.flatten(), sizes.flatten()]).corrcoef()[0, 1].nan_to_num())

    return (agreement(stored) - agreement(swizzle.unswizzle(stored))) * (sizes.numel() / 2) ** 0.5
