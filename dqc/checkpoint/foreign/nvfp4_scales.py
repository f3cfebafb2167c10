"""NVFP4 block scales that may be padded or swizzled, in a file that does not say.

Swizzled scales keep their shape if that is a multiple of 128×4. Then only their values tell.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from dqc.checkpoint.foreign import swizzle
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.lazy_tensors import cropped
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.quant_methods import METHODS, fp4

BLOCK = METHODS["nvfp4"].block_columns
# ModelOpt may pad each row of scales to a multiple of this.
PADDED_WIDTH = 16
SAMPLED_LAYERS = 16
# In standard deviations of what unrelated scales and codes would give.
CLEAR_EVIDENCE = 5.0


def is_nvfp4_matrix(fields: Tensors) -> bool:
    if not {"weight_codes", "weight_scale", "weight_scale_2"} <= fields.keys():
        return False
    codes = fields["weight_codes"]
    is_packed = codes.dtype == torch.uint8 and len(codes.shape) == 2 and codes.numel > 0
    return is_packed and codes.shape[1] * 2 % BLOCK == 0 and fields["weight_scale"].dtype.itemsize == 1


def are_swizzled(layers: Iterable[Tensors]) -> bool | None:
    """None if neither the shapes nor the values tell."""
    matrices = [(fields["weight_codes"], fields["weight_scale"]) for fields in layers if is_nvfp4_matrix(fields)]
    for codes, scales in matrices:
        plain = _plain_shape(codes, scales)
        if scales.shape != plain or swizzle.swizzled_shape(*plain) != plain:
            return scales.shape == swizzle.swizzled_shape(*plain)
    # A file that is still on the hub is only being planned, and both answers give one plan.
    if not matrices or not matrices[0][1].path.exists():
        return False
    sample = matrices[:: -(-len(matrices) // SAMPLED_LAYERS)]
    evidence = sum(_evidence_of_swizzling(*matrix) for matrix in sample) / len(sample) ** 0.5
    return evidence > 0 if abs(evidence) >= CLEAR_EVIDENCE else None


def plain_scales(codes: ReadableTensor, scales: ReadableTensor, is_swizzled: bool) -> ReadableTensor | None:
    """One for each block of the codes, in their order. None if their shape does not allow that."""
    shape = _plain_shape(codes, scales)
    ordered = swizzle.unswizzled(scales, *shape) if is_swizzled else scales
    if ordered is None or ordered.shape != shape:
        return None
    return cropped(ordered, *_blocks_of(codes))


def _blocks_of(codes: ReadableTensor) -> tuple[int, int]:
    return codes.shape[0], codes.shape[1] * 2 // BLOCK


def _plain_shape(codes: ReadableTensor, scales: ReadableTensor) -> tuple[int, int]:
    """Before any swizzling, but with ModelOpt's padding if the scales have that width."""
    rows, blocks = _blocks_of(codes)
    padded = blocks + -blocks % PADDED_WIDTH
    return rows, padded if scales.shape[1:] == (padded,) else blocks


def _evidence_of_swizzling(codes: ReadableTensor, scales: ReadableTensor) -> float:
    """A block with an outlier has a large scale and otherwise small codes, so in the true order the two oppose."""
    sizes = fp4.E2M1.decode(codes.rows(0, swizzle.TILE_ROWS)).abs().view(swizzle.TILE_ROWS, -1, BLOCK).mean(2)
    stored = scales.rows(0, swizzle.TILE_ROWS)

    def agreement(candidate: Tensor) -> float:
        logs = candidate[:, : sizes.shape[1]].float().clamp_min(2.0**-9).log()
        logs = logs - logs.mean(0) - logs.mean(1, keepdim=True)  # Whole rows and columns differ in size, too.
        return float(torch.stack([logs.flatten(), sizes.flatten()]).corrcoef()[0, 1].nan_to_num())

    return (agreement(stored) - agreement(swizzle.unswizzle(stored))) * (sizes.numel() / 2) ** 0.5
