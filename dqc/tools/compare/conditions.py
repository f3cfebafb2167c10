"""What is the same for every model in a comparison or a tuning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from dqc.generation.offload import Offload
from dqc.generation.sampling import Sample, Sampling
from dqc.loading.dtypes import DEFAULT, Dtypes


@dataclass(frozen=True)
class Conditions:
    sampling: Sampling
    device: torch.device
    # The denoiser's, and that of every component but those in `other_dtypes`.
    dtype: torch.dtype
    pin: tuple[str, ...]
    compile: bool
    compile_fallback: bool
    # The first samples also get trajectories and baselines.
    probes: int
    offload: Offload = Offload.AUTO
    other_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    @property
    def dtypes(self) -> Dtypes:
        return {**self.other_dtypes, DEFAULT: self.dtype} if self.other_dtypes else self.dtype

    def is_probe(self, sample: Sample) -> bool:
        return sample.index < self.probes
