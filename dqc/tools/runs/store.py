"""Finished samples on disk: what makes a run resumable, its memory flat, and the reference reusable."""

from __future__ import annotations

from collections.abc import Iterable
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
    stage_seconds: dict[str, float] = {}
    peak_memory_bytes: int
    # Of the model that made the sample, up to then.
    compile_seconds: float
    graphs: int
    fallbacks: dict[str, str]
    kernels: dict[str, int]
    speed_notes: list[str]
    # Quantized denoisers that made no part of the sample.
    unscored: list[str] = []
    offload: str
    trajectory: list[TensorError | None] = []
    layers: list[LayerError] = []
    # The names of the record's other entries.
    parts: list[str] = []


@dataclass(frozen=True)
class Record:
    """One generated sample, as cache entries: its facts, its output, and the latents of each step."""

    cache: Cache
    key: Any

    def is_whole(self) -> bool:
        """A damaged record is simply made again."""
        stored = self._entry("facts").read()
        parts = Facts.model_validate_json(stored).parts if stored else []
        return bool(parts) and all(self._entry(part).read() is not None for part in parts)

    def write(self, output: Media, facts: Facts, latents: Iterable[Tensor]) -> None:
        steps = (save({"values": values.contiguous()}) for values in latents)
        parts = []
        for kind, contents in (("output", output.parts()), ("step", steps)):
            for place, content in enumerate(contents):
                parts.append(f"{kind} {place}")
                self._entry(parts[-1]).write(content)
        self._entry("facts").write(facts.model_copy(update={"parts": parts}).model_dump_json().encode())

    def facts(self) -> Facts:
        return Facts.model_validate_json(self._read("facts"))

    def output(self) -> Media:
        return Media.from_parts(lambda place: self._read(f"output {place}"))

    def latents(self, step: int) -> Tensor:
        return load(self._read(f"step {step}"))["values"]

    def _entry(self, part: str) -> Entry:
        return self.cache.entry(self.key, part)

    def _read(self, part: str) -> bytes:
        if (content := self._entry(part).read()) is None:
            raise RunError(f"A sample vanished from {self.cache.folder}. Run again, and it is made anew.")
        return content
