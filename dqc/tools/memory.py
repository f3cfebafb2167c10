"""Peak memory over a stretch of work."""

from __future__ import annotations

import threading
from typing import Self

import psutil
import torch

SAMPLE_SECONDS = 0.01


class PeakMemory:
    """On an accelerator, torch's own peak; on a CPU, the process's resident memory, sampled.

    With `anonymous`, pages mapped from files are left out: the system can drop those at will.
    """

    def __init__(self, device: torch.device, anonymous: bool = False) -> None:
        self.device, self.anonymous = device, anonymous
        self.start = self.bytes = 0
        self._process = psutil.Process()
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self.start = torch.cuda.memory_allocated(self.device)
        else:
            self.start = self.bytes = self._resident()
            self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self.device)
        else:
            self._done.set()
            self._sampler.join()
            self.bytes = max(self.bytes, self._resident())

    def _sample(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            self.bytes = max(self.bytes, self._resident())

    def _resident(self) -> int:
        info = self._process.memory_info()
        return info.rss - (getattr(info, "shared", 0) if self.anonymous else 0)
