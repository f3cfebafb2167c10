"""Free space, permissions, and writes that survive a power cut."""

from __future__ import annotations

import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dqc.errors import DqcError
from dqc.io.sizes import format_bytes

# What a killed writer left is removed once it is this old.
ABANDONED_SECONDS = 24 * 3600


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


def inherit_access(old: Path, new: Path) -> None:
    """Give `new` the group, the mode and the access lists of what it replaces, so that what was private stays so."""
    if old.is_symlink() or new.is_symlink() or not old.exists() or old.is_dir() != new.is_dir():
        return
    status, written = old.stat(), new.stat()
    mode = stat.S_IMODE(status.st_mode) | (stat.S_IRWXU if new.is_dir() else 0)
    if status.st_gid != written.st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # Those rights were another group's.
    with suppress(OSError):  # Not every file system has modes.
        shutil.copystat(old, new)
        new.chmod(mode)
    with suppress(OSError):
        os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))


def remove_abandoned_writes(folder: Path, suffix: str) -> None:
    """What `write_atomically` left of files with this suffix when it was killed."""
    for path in folder.glob(f".*{suffix}.{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError):  # Another process may have been first.
            if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink()


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_all([temporary])
        inherit_access(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
