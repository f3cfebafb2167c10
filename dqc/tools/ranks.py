"""Share work among the processes that `torchrun` starts. One process alone is rank 0 of 1."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from dqc.backends.hardware import best_device

T = TypeVar("T")
# A rank with cached work waits for the whole of another's.
PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on the first rank; nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        distributed.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def everyones(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.from_first(self.collect(value))

    def from_first(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def device(self) -> torch.device:
        device = best_device()
        if device.type == "cuda" and self.size > 1:
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return device


@contextmanager
def joined(wanted: bool) -> Iterator[Ranks]:
    """Gloo, on any device: only small Python objects travel."""
    ours = wanted and not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ours:
        distributed.init_process_group("gloo", timeout=PATIENCE)
    if not (wanted and distributed.is_initialized()):
        yield Ranks()
        return
    group = distributed.group.WORLD if ours else distributed.new_group(backend="gloo", timeout=PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        distributed.destroy_process_group(group)
