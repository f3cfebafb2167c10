"""Finished samples on disk: what makes a run resumable, its memory flat, and the reference reusable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from dqc.errors import RunError
from dqc.io.cache import Cache, Entry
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
    speed_notes: list[str]
    offload: str
    has_sound: bool
    trajectory: list[TensorError | None] = []
    layers: list[LayerError] = []
    # How many steps' latents the record holds.
    kept_steps: int = 0


@dataclass(frozen=True)
class Record:
    """One generated sample, as cache entries: its facts, its frames, and the latents of each step."""

    cache: Cache
    key: Any

    def is_whole(self) -> bool:
        """A damaged record is simply made again."""
        stored = self._entry("facts").read()
        parts = ["frames", *range(Facts.model_validate_json(stored).kept_steps)] if stored else []
        return bool(parts) and all(self._entry(part).read() is not None for part in parts)

    def write(self, frames: Frames, facts: Facts, latents: list[Tensor]) -> None:
        parts: dict[str | int, Tensor] = {"frames": torch.from_numpy(frames), **dict(enumerate(latents))}  # type: ignore[dict-item]
        for part, values in parts.items():
            self._entry(part).write(save({"values": values.contiguous()}))
        self._entry("facts").write(facts.model_copy(update={"kept_steps": len(latents)}).model_dump_json().encode())

    def facts(self) -> Facts:
        return Facts.model_validate_json(self._read("facts"))

    def output(self) -> Output:
        facts = self.facts()
        return Output(load(self._read("frames"))["values"].numpy(), facts.is_video, facts.finite)

    def latents(self, step: int) -> Tensor:
        return load(self._read(step))["values"]

    def _entry(self, part: str | int) -> Entry:
        return self.cache.entry(self.key, part)

    def _read(self, part: str | int) -> bytes:
        if (content := self._entry(part).read()) is None:
            raise RunError(f"A sample vanished from {self.cache.folder}. Run again, and it is made anew.")
        return content
