"""Finished samples on disk: what makes a run resumable, its memory flat, and the reference reusable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from dqc.errors import RunError
from dqc.generation.media import Media
from dqc.io.cache import Cache, Entry
from dqc.tools.metrics.tensors import LayerError, TensorError


class Facts(BaseModel):
    """What was measured while one sample was made."""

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
    """One generated sample, as cache entries: its facts, its output, and the latents of each step."""

    cache: Cache
    key: Any

    def is_whole(self) -> bool:
        """A damaged record is simply made again."""
        stored = self._entry("facts").read()
        parts = ["output", *range(Facts.model_validate_json(stored).kept_steps)] if stored else []
        return bool(parts) and all(self._entry(part).read() is not None for part in parts)

    def write(self, output: Media, facts: Facts, latents: list[Tensor]) -> None:
        self._entry("output").write(output.to_bytes())
        for step, values in enumerate(latents):
            self._entry(step).write(save({"values": values.contiguous()}))
        self._entry("facts").write(facts.model_copy(update={"kept_steps": len(latents)}).model_dump_json().encode())

    def facts(self) -> Facts:
        return Facts.model_validate_json(self._read("facts"))

    def output(self) -> Media:
        return Media.from_bytes(self._read("output"))

    def latents(self, step: int) -> Tensor:
        return load(self._read(step))["values"]

    def _entry(self, part: str | int) -> Entry:
        return self.cache.entry(self.key, part)

    def _read(self, part: str | int) -> bytes:
        if (content := self._entry(part).read()) is None:
            raise RunError(f"A sample vanished from {self.cache.folder}. Run again, and it is made anew.")
        return content
