"""What a folded model remembers, and its checkpoint stores."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Fold(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    layers: tuple[str, ...] = Field(min_length=1)
    rank: int = Field(gt=0)
    # The module that takes the timesteps, from 0 to `last_timestep`.
    sinusoid: str
    last_timestep: float = Field(gt=0)
    # The module whose output the layers get, after these activations.
    embedder: str
    activations: tuple[Literal["silu", "mish", "relu", "gelu"], ...]
    # The basis holds only while their weights stay as they are.
    embedder_layers: tuple[str, ...]
    # The share of an input that may lie outside the basis, as rounding leaves some there.
    tolerance: float = Field(default=0, ge=0, lt=1)
    # Of the worst layer at the worst timestep. None: nothing is fitted yet, and the rank is a bound.
    snr_db: float | None = None

    @property
    def summary(self) -> str:
        if self.snr_db is None:
            return f"sees only the time: rank {self.rank} at most"
        return f"sees only the time: rank {self.rank}, {self.snr_db:.0f} dB at worst"
