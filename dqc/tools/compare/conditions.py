"""What is the same for every model in a comparison or a tuning."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from dqc.generation.offload import Offload
from dqc.generation.sampling import Sample, Sampling


@dataclass(frozen=True)
class Conditions:
    sampling: Sampling
    device: torch.device
    dtype: torch.dtype
    pin: tuple[str, ...]
    compile: bool
    compile_fallback: bool
    # The first samples also get trajectories and baselines.
    probes: int
    offload: Offload = Offload.AUTO

    def is_probe(self, sample: Sample) -> bool:
        return sample.index < self.probes
