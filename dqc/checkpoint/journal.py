"""How far a checkpoint's writing has come, so that a run that was killed or interrupted goes on from there."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dqc.checkpoint import manifest
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.io.publish import JOURNAL, write_atomically
from dqc.io.text import json_text, read_json_object

# Each entry waits for the disk, and a run shorter than this leaves nothing behind.
SECONDS_BETWEEN_ENTRIES = 5.0


class Journal:
    def __init__(self, folder: Path, key: str) -> None:
        """`key` covers all that decides the checkpoint's bytes. Work under another key is thrown away."""
        self._folder, self._key, self._last_entry = folder, key, time.monotonic()
        # Component -> how many of its tensors are on the disk.
        self._finished: dict[str, int] = {}
        with suppress(DqcError):
            self._finished = read_json_object(folder / JOURNAL).get(key, {})
        if not self._finished:
            discard_work(folder)

    def unfinished(self, component: str, tensors: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
        """The caller must write each piece before it asks for the next."""
        for count, pieces in enumerate(tensors, 1):
            if count <= self._finished.get(component, 0):
                continue
            yield from pieces
            self._finished[component] = count
            if time.monotonic() - self._last_entry > SECONDS_BETWEEN_ENTRIES:
                manifest.flush_weights(self._folder)
                write_atomically(self._folder / JOURNAL, json_text({self._key: self._finished}))
                self._last_entry = time.monotonic()

    def close(self) -> None:
        for path in self._folder.glob(f"*{JOURNAL}*"):  # With the temporary of an entry that was cut short.
            path.unlink()


def discard_work(folder: Path) -> None:
    (folder / JOURNAL).unlink(missing_ok=True)  # First, so that it never vouches for files that are gone.
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
