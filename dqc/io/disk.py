"""Free space, and writes that survive a power cut."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from dqc.errors import DqcError
from dqc.io.sizes import format_bytes


def files_in(folder: Path) -> list[str]:
    """At any depth, relative to the folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def require_room(folder: Path, size: float, output: object) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise DqcError(
            f"{output} needs {format_bytes(size)} more, but its disk has {format_bytes(free)} free. Make room."
        )


def sync_all(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_all([temporary])
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
