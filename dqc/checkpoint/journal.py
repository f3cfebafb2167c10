"""How far a checkpoint's writing has come, so that a run that was killed or interrupted goes on from there."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dqc.checkpoint.manifest import checksum
from dqc.checkpoint.tensor_files import Piece, StoredTensor
from dqc.io.cache import Cache
from dqc.io.disk import sync_all
from dqc.io.keys import entry_version
from dqc.io.publish import Staging

logger = logging.getLogger(__name__)

# Each entry waits for the disk, and a run shorter than this leaves nothing behind.
SECONDS_BETWEEN_ENTRIES = 5.0


class Journal:
    """It holds a checksum for each tensor that was written, so a resumed run trusts nothing that it has not reread."""

    def __init__(self, staging: Staging, key: object) -> None:
        """`key` covers all that decides the checkpoint's bytes. Work under another key is thrown away."""
        versions = entry_version("weights"), entry_version("calibration")
        self._folder, self._entry = staging.folder, Cache(staging.work, "journal").entry(versions, key)
        self._last_entry = time.monotonic()
        # Component -> how many of its source tensors are on the disk.
        self._finished: dict[str, int]
        # File, offset, length and checksum.
        self._written: list[tuple[str, int, int, str]]
        self._finished, self._written = self._entry.read_json() or ({}, [])
        self._unrecorded: set[tuple[Path, int, int]] = set()
        if not all(self._is_intact(*tensor) for tensor in self._written):
            logger.warning("The unfinished files in %s are damaged or gone, so they are written anew.", self._folder)
            self._finished, self._written = {}, []
        if not self._finished:
            staging.discard()

    def unfinished(self, component: str, tensors: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
        """The caller must write each piece, and say where with `note`, before it asks for the next."""
        for count, pieces in enumerate(tensors, 1):
            if count <= self._finished.get(component, 0):
                continue
            yield from pieces
            self._finished[component] = count
            if time.monotonic() - self._last_entry > SECONDS_BETWEEN_ENTRIES:
                self._record()

    def note(self, place: StoredTensor) -> None:
        self._unrecorded.add((place.path, place.offset, place.nbytes))

    def _record(self) -> None:
        sync_all({path for path, _, _ in self._unrecorded})
        while self._unrecorded:
            path, offset, length = self._unrecorded.pop()
            self._written.append((str(path.relative_to(self._folder)), offset, length, checksum(path, offset, length)))
        self._entry.write_json([self._finished, self._written])
        self._last_entry = time.monotonic()

    def _is_intact(self, name: str, offset: int, length: int, expected: str) -> bool:
        return (self._folder / name).is_file() and checksum(self._folder / name, offset, length) == expected
