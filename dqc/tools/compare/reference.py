"""The model that `compare` and `tune` measure against: a folder, a hub id or a live pipeline."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras
from dqc.checkpoint.single_file import open_source
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.generation.sampling import Sampling
from dqc.loading.dtypes import DEFAULT, DtypesLike, parse_dtypes
from dqc.models.components import Kind, kinds_of, main_component, models_of
from dqc.tools.compare.candidates import REFERENCE, AnyCandidate, Candidate
from dqc.tools.compare.command import without_local_path
from dqc.tools.compare.conditions import Conditions
from dqc.tools.compare.live import LiveCandidate, is_pipeline
from dqc.tools.ranks import Ranks


@dataclass(frozen=True)
class Reference:
    # As a report shows it.
    name: str
    candidate: AnyCandidate
    device: torch.device
    # As `Conditions` takes them.
    dtype: torch.dtype
    other_dtypes: dict[str, torch.dtype]

    @classmethod
    def of(
        cls,
        model: Any,
        options: HubOptions,
        lora: Loras | None,
        device: torch.device | str | None,
        dtype: DtypesLike | None,
        ranks: Ranks,
    ) -> Reference:
        """A live pipeline keeps its own device and dtype, unless others are asked for. A stored one gets BF16."""
        if isinstance(model, str | os.PathLike):
            stored = Candidate(REFERENCE, open_source(model, options), None, lora)
            dtypes = _each_dtype(dtype, dict.fromkeys(stored.source.models, torch.bfloat16), stored.source.kinds)
            return cls(without_local_path(str(model)), stored, parse_device(device or ranks.device()), *dtypes)
        if not is_pipeline(model):
            raise DqcError(f"Pictures need a hub id, a folder or a whole pipeline, not a {type(model).__name__}.")
        if lora:
            raise DqcError("A live pipeline is run as it is. Call its load_lora_weights, and leave lora= out.")
        live = LiveCandidate(REFERENCE, model)
        return cls(
            type(model).__name__,
            live,
            parse_device(device or live.device),
            *_each_dtype(dtype, live.dtypes, kinds_of(models_of(model))),
        )

    def sampling(self, **options: Any) -> Sampling:
        if isinstance(self.candidate, LiveCandidate):
            return Sampling.of_live(self.candidate.pipe, **options)
        return Sampling.of(self.candidate.source, **options)

    def conditions(self, sampling: Sampling, backend: str | None, offload: str) -> Conditions:
        """Eager, and with no probes."""
        pin, mode = parse_pin(backend), Offload.parse(offload)
        return Conditions(sampling, self.device, self.dtype, pin, False, False, 0, mode, self.other_dtypes)


def folders_read_by(*candidates: AnyCandidate) -> tuple[Path, ...]:
    """Which no output may overlap."""
    return tuple(candidate.source.location.folder for candidate in candidates if isinstance(candidate, Candidate))


def _each_dtype(
    asked: DtypesLike | None, usual: dict[str, torch.dtype], kinds: dict[str, Kind]
) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """The denoiser's, and those of the components that differ from it."""
    parsed = {} if asked is None else parse_dtypes(asked)
    named = parsed if isinstance(parsed, dict) else {DEFAULT: parsed}
    for name in named.keys() - {DEFAULT, *usual}:
        raise DqcError(f"The dtype names {name!r}, but the pipeline's models are: {', '.join(usual)}.")
    dtypes = {name: named.get(name) or named.get(DEFAULT, own) for name, own in usual.items()}
    main = dtypes[main_component(kinds)]
    return main, {name: dtype for name, dtype in dtypes.items() if dtype != main}
