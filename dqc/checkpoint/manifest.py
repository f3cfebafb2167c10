"""The list of a checkpoint's files with their checksums. It also marks a folder as dqc's to replace."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dqc import progress
from dqc.checkpoint.layout import FORMAT_VERSION, require_known_version
from dqc.errors import DqcError
from dqc.files import json_text, read_json_object

MANIFEST = "dqc_manifest.json"


def seal(folder: Path) -> None:
    """Checksum every file and flush it to the disk, so that a power cut cannot leave a folder of empty files."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(4) as pool:
        flushed = pool.map(_flush, files)  # The disk works while the processor hashes.
        digests = dict(zip(files, pool.map(_sha256, files), strict=True))
        list(flushed)
    checksums = {path.relative_to(folder).as_posix(): digest for path, digest in digests.items()}
    (folder / MANIFEST).write_text(json_text({"format_version": FORMAT_VERSION, "sha256": checksums}))
    _flush(folder / MANIFEST)


def verify(folder: Path) -> int:
    """Return the number of files, all of which are as they were written."""
    if not (folder / MANIFEST).is_file():
        raise DqcError(f"{folder} has no {MANIFEST}, so it has no checksums. Name the top of a dqc checkpoint.")
    manifest = read_json_object(folder / MANIFEST)
    require_known_version(manifest.get("format_version"), folder / MANIFEST)
    checksums = manifest.get("sha256")
    if not isinstance(checksums, dict) or not checksums:
        raise DqcError(f"{folder / MANIFEST} lists no files. Copy the checkpoint again.")
    present = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    with progress.task("Verifying", len(checksums)) as advance:
        for name, digest in checksums.items():
            if name not in present or _sha256(present[name]) != digest:
                state = "has changed since it was written" if name in present else "is missing"
                raise DqcError(f"{folder / name} {state}. Copy the checkpoint again, or quantize anew.")
            advance(1)
    return len(checksums)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
