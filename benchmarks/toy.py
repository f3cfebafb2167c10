"""The samples that the step cache and tuning are measured on."""

from __future__ import annotations

import random
from typing import Any

from torch import Tensor

from training.scenes import COLORS, GROUNDS, POSITIONS, SHAPES, TEXTURES

STEPS = 28
# Seeds, and for the toy its prompts. No default was chosen on the unseen ones.
FIRST_SEARCHED, FIRST_UNSEEN, NEGATIVE = 50, 100, 255


def toy_prompts(count: int = NEGATIVE + 1) -> list[str]:
    draw, parts = random.Random(1), [list(options) for options in (COLORS, TEXTURES, SHAPES, POSITIONS, GROUNDS)]
    return ["a {} {} {} at the {} on {}".format(*map(draw.choice, parts)) for _ in range(count)]


def guided_by(scale: float) -> dict[str, Any]:
    """A pipeline's arguments for true guidance, away from a negative prompt."""
    return {} if scale == 1 else {"negative_prompt": toy_prompts()[NEGATIVE], "true_cfg_scale": scale}


def psnr(pictures: Tensor, expected: Tensor) -> Tensor:
    """Of each picture, whose values run from -1 to 1."""
    return -10 * ((pictures - expected) / 2).square().flatten(1).mean(1).log10()
