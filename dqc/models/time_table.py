"""A table in place of the time embedder, as in the "pruned" MiniMax-H3 that ComfyUI's users have.

Its rows are a few coordinates, at even steps of time from 0 to 1, and the modulation layers read them as they are.
diffusers' blocks apply a SiLU first. But silu(x) − silu(−x) = x, so they stay as they are: they get each coordinate
beside its negative, and a weight W becomes [W, −W].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# In a model's config: the table's rows.
ROWS_KEY = "_dqc_time_table"


class TimeTable(nn.Module):
    def __init__(self, rows: int, coordinates: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(rows, coordinates))

    def forward(self, timestep: Tensor) -> Tensor:
        place = timestep.clamp(0, 1) * (len(self.table) - 1)
        below = place.long().clamp_max(len(self.table) - 2)
        return with_negatives(self.table[below].lerp(self.table[below + 1], (place - below)[..., None]))


def with_negatives(values: Tensor) -> Tensor:
    return torch.cat([values, -values], -1)


def has_time_table(model: nn.Module) -> bool:
    return isinstance(getattr(model, "time_embedder", None), TimeTable)


def install_time_table(model: Any, rows: Any) -> None:
    if type(model).__name__ != "MiniMaxH3Transformer3DModel" or type(rows) is not int or rows < 2:
        raise ValueError(f"it cannot have a time table of {rows!r:.20} rows")
    model.time_proj, model.time_embedder = nn.Identity(), TimeTable(rows, model.config.time_embed_dim // 2)
