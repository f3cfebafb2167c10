"""The model that `compare` and `tune` measure against: a folder, a hub id or a live pipeline."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dqc.backends.hardware import parse_device
from dqc.checkpoint.layout import parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.single_file import open_source
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.tools.compare.candidates import REFERENCE, AnyCandidate, Candidate
from dqc.tools.compare.command import without_local_path
from dqc.tools.compare.live import LiveCandidate, is_pipeline
from dqc.tools.ranks import Ranks


@dataclass(frozen=True)
class Reference:
    # As a report shows it.
    name: str
    candidate: AnyCandidate
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        model: Any,
        options: HubOptions,
        lora: Loras | None,
        device: torch.device | str | None,
        dtype: torch.dtype | str | None,
        ranks: Ranks,
    ) -> Reference:
        """A live pipeline keeps its own device and dtype, unless others are asked for. A stored one gets BF16."""
        if isinstance(model, str | os.PathLike):
            stored = Candidate(REFERENCE, open_source(model, options), None, lora)
            name = without_local_path(str(model))
            return cls(name, stored, parse_device(device or ranks.device()), parse_dtype(dtype or torch.bfloat16))
        if not is_pipeline(model):
            raise DqcError(f"Pictures need a hub id, a folder or a whole pipeline, not a {type(model).__name__}.")
        if lora:
            raise DqcError("A live pipeline is run as it is. Call its load_lora_weights, and leave lora= out.")
        live = LiveCandidate(REFERENCE, model)
        return cls(type(model).__name__, live, parse_device(device or live.device), parse_dtype(dtype or live.dtype))

    def sampling(self, **options: Any) -> Sampling:
        if isinstance(self.candidate, LiveCandidate):
            return Sampling.of_live(self.candidate.pipe, **options)
        return Sampling.of(self.candidate.source, **options)


def folders_read_by(*candidates: AnyCandidate) -> tuple[Path, ...]:
    """Which no output may overlap."""
    return tuple(candidate.source.location.folder for candidate in candidates if isinstance(candidate, Candidate))
