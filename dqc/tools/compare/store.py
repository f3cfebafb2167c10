"""Finished samples on disk: what makes a run resumable, its memory flat, and the reference reusable."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dqc.files import write_atomically
from dqc.tools.compare.scoring import Output
from dqc.tools.metrics.pixels import Frames
from dqc.tools.metrics.tensors import TensorError
from dqc.tools.report.schema import LayerError


class Facts(BaseModel):
    """What was measured while one sample was made."""

    is_video: bool
    finite: bool
    seconds: float
    peak_memory_bytes: int
    # Of the model that made the sample, up to then.
    compile_seconds: float
    graphs: int
    fallbacks: dict[str, str]
    kernels: dict[str, int]
    trajectory: list[TensorError | None] = []
    layers: list[LayerError] = []


@dataclass(frozen=True)
class Record:
    path: Path

    def is_whole(self) -> bool:
        """A damaged record is simply made again."""
        try:
            self.facts()
            os.utime(self.path)  # For `pruned_cache`.
        except (OSError, SafetensorError, ValueError, TypeError, KeyError):
            return False
        return True

    def write(self, frames: Frames, facts: Facts, latents: list[Tensor]) -> None:
        tensors = {"frames": torch.from_numpy(frames), **{f"latents.{i}": value for i, value in enumerate(latents)}}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        write_atomically(self.path, save(contiguous, {"facts": facts.model_dump_json()}))

    def facts(self) -> Facts:
        with safe_open(self.path, "pt") as file:
            return Facts.model_validate_json(file.metadata()["facts"])

    def output(self) -> Output:
        facts = self.facts()
        return Output(self._tensor("frames").numpy(), facts.is_video, facts.finite)

    def latents(self, step: int) -> Tensor:
        return self._tensor(f"latents.{step}")

    def _tensor(self, name: str) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(name).clone()
