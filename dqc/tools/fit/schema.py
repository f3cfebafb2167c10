"""What `dqc fit --json` holds."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from dqc.generation.offload import Offload
from dqc.tools.fit.cards import Card


class Option(BaseModel):
    recipe: dict[str, Any]
    offload: Offload
    weight_bytes: int
    # Estimated.
    peak_bytes: int
    fits: bool
    # Component -> the bytes of its weights.
    components: dict[str, int]
    # Those of them that are autoencoders, and large enough to be worth quantizing.
    autoencoders: list[str] = []
    # Whether the card multiplies the denoiser's format as it is. None: the card is not known.
    native: bool | None
    # What options are ranked by: the signal-to-noise of their formats on Gaussian values. None: nothing is quantized.
    snr_db: float | None


class Fit(BaseModel):
    model: str
    card: Card
    dtype: str
    # The pipeline's arguments that the peaks are for. All others have their defaults.
    arguments: dict[str, Any]
    # The recommended one first. If that does not fit, none does, and it is the smallest.
    options: list[Option]
    notes: list[str]
