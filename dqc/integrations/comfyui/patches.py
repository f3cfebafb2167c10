"""ComfyUI's patches of one weight, as a term to add to the layer's output.

ComfyUI would merge them, and quantize again. That rounds a weak LoRA away, and searches a trellis anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqc.errors import DqcError

# Their updates do not depend on the weight, unless they come with DoRA's magnitudes.
ADDITIVE_ADAPTERS = ("lora", "loha", "lokr")


class Patch(NamedTuple):
    """As a `ModelPatcher` lists them."""

    strength: float
    # An adapter, or a tuple or a list for a difference, a replacement or a merge.
    content: Any
    strength_model: float
    # The dimension, the start and the length of the part that it changes. None: all of the weight.
    offset: tuple[int, int, int] | None
    function: Any

    @property
    def is_plain_lora(self) -> bool:
        if getattr(self.content, "name", None) != "lora" or self.strength_model != 1 or self.function is not None:
            return False
        return all(extra is None for extra in self.content.weights[3:])  # Tucker's core, DoRA, a new shape.

    @property
    def factor_values(self) -> int:
        return sum(factor.numel() for factor in self.content.weights[:2]) if self.is_plain_lora else 0

    @property
    def reads_the_weight(self) -> bool:
        if isinstance(self.content, tuple | list):
            return False
        has_magnitudes = any(key.endswith("dora_scale") for key in self.content.loaded_keys)
        return has_magnitudes or self.content.name not in ADDITIVE_ADAPTERS


def joined_factors(key: str, patches: Sequence[Patch], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(down, up) in FP32, whose product is the sum of these plain LoRAs' updates."""
    downs, ups = [], []
    for patch in patches:
        up, down, alpha = patch.content.weights[:3]
        spans = [slice(0, size) for size in shape]
        if patch.offset:
            dimension, start, length = patch.offset
            spans[dimension] = slice(start, start + length)
        up, down, rank = up.flatten(1), down.flatten(1), len(down)
        ups.append(torch.zeros(shape[0], rank, device="cpu"))
        downs.append(torch.zeros(rank, shape[1], device="cpu"))
        up_place, down_place = ups[-1][spans[0]], downs[-1][:, spans[1]]
        if (up.shape, down.shape) != (up_place.shape, down_place.shape):
            raise DqcError(
                f"A LoRA is {len(up)}×{down.shape[1]} where {key} is {len(up_place)}×{down_place.shape[1]}. "
                "It was made for another model: remove it."
            )
        up_place.copy_(up).mul_(patch.strength * (1 if alpha is None else alpha / rank))
        down_place.copy_(down)
    return torch.cat(downs), torch.cat(ups, 1)
