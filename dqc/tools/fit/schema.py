"""What `dqc fit --json` holds."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from dqc.generation.offload import Offload
from dqc.io.sizes import format_bytes
from dqc.tools.fit.cards import Card


class Option(BaseModel):
    recipe: dict[str, Any]
    offload: Offload
    weight_bytes: int
    # Estimated.
    peak_bytes: int
    # Of weights that wait in host memory, and the buffers that they pass through.
    ram_bytes: int
    # Of weights that go to the card in an average denoising step.
    bus_bytes_per_step: int
    # In the card's memory, and in the host's if that is known.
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
    # The recommended one first. If that does not fit, none does, and it comes closest.
    options: list[Option]
    notes: list[str]

    def shortfall(self) -> str:
        """Why even the first option does not fit, and what to do."""
        best, card = self.options[0], self.card
        room, need = format_bytes(card.vram_bytes), format_bytes(best.peak_bytes)
        cure = "Lower --height, --width or the frames"
        if card.ram_bytes is not None:
            room += f" with {format_bytes(card.ram_bytes)} of RAM"
            need += f" with {format_bytes(best.ram_bytes)} of RAM" if best.ram_bytes else ""
            if card.ram_bytes < max(best.ram_bytes, best.weight_bytes):
                cure = "Free some RAM to offload into"
        return f"Nothing fits in {room}: the closest takes {need}. {cure}."
