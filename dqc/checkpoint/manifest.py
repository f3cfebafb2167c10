"""The list of a checkpoint's files with their checksums. It also marks a folder as dqc's to replace."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from dqc.checkpoint.layout import FORMAT_VERSION, require_known_version
from dqc.errors import DqcError
from dqc.io import progress
from dqc.io.text import json_text, read_json_object

MANIFEST = "dqc_manifest.json"
FLUSH_SECONDS = 0.2


@contextmanager
def flushing(folder: Path) -> Iterator[None]:
    """Keep the disk busy while the folder is written, so that `seal` has little left to wait for."""
    done = threading.Event()

    def keep_flushing() -> None:
        while not done.wait(FLUSH_SECONDS):
            with suppress(FileNotFoundError):  # An earlier run's work may be being discarded.
                flush_weights(folder)

    with ThreadPoolExecutor(1) as pool:
        flusher = pool.submit(keep_flushing)
        try:
            yield
        finally:
            done.set()
        flusher.result()  # The system reports a failed write only once.


def flush_weights(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        _flush(path)


def seal(folder: Path) -> None:
    """Checksum every file and flush it to the disk, so that a power cut cannot leave a folder of empty files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(4) as pool:
        flushed = pool.map(_flush, files)  # The disk works while the processor hashes.
        digests = dict(zip(files, pool.map(checksum, files), strict=True))
        list(flushed)
    checksums = {path.relative_to(folder).as_posix(): digest for path, digest in digests.items()}
    (folder / MANIFEST).write_text(json_text({"format_version": FORMAT_VERSION, "xxh3_128": checksums}))
    _flush(folder / MANIFEST)


def verify(folder: Path) -> int:
    """Return the number of files, all of which are as they were written."""
    if not (folder / MANIFEST).is_file():
        raise DqcError(f"{folder} has no {MANIFEST}, so it has no checksums. Name the top of a dqc checkpoint.")
    manifest = read_json_object(folder / MANIFEST)
    require_known_version(manifest.get("format_version"), folder / MANIFEST)
    checksums = manifest.get("xxh3_128")
    if not isinstance(checksums, dict) or not checksums:
        raise DqcError(f"{folder / MANIFEST} lists no files. Copy the checkpoint again.")
    present = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    with progress.task("Verifying", len(checksums)) as advance:
        for name, digest in checksums.items():
            if name not in present or checksum(present[name]) != digest:
                state = "has changed since it was written" if name in present else "is missing"
                raise DqcError(f"{folder / name} {state}. Copy the checkpoint again, or quantize anew.")
            advance(1)
    return len(checksums)


def checksum(path: Path) -> str:
    """Against damage, not forgery. SHA-256 would take as long as the quantizing."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
