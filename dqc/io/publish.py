"""Outputs that harm nothing: no overlap with an input, one writer, and folders that appear whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dqc.errors import DqcError, RunError
from dqc.io.sizes import format_bytes

# A staged folder that holds this file has work worth resuming.
JOURNAL = ".dqc-journal.json"
_AT_CWD, _RENAME_EXCHANGE = -100, 2


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def require_room(folder: Path, size: float, output: object) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise DqcError(
            f"{output} needs {format_bytes(size)} more, but its disk has {format_bytes(free)} free. Make room."
        )


def refuse_overlap(out: Path, sources: tuple[Path, ...], may_hold_them: bool = False) -> None:
    for source in map(Path.resolve, sources):
        if out.is_relative_to(source) or (source.is_relative_to(out) and not may_hold_them):
            raise DqcError(f"The output {out} overlaps the input {source}. Choose a folder outside it.")


def check_output(out: Path, marker: str, force: bool, sources: tuple[Path, ...] = ()) -> None:
    """Refuse an output that would harm a source or a stranger's files. `marker` is a file that dqc leaves in it."""
    out = out.resolve()
    refuse_overlap(out, sources)
    if Path.cwd().is_relative_to(out):
        raise DqcError(f"The output {out} holds the current folder. Name a new folder inside it.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / marker).is_file():
        raise DqcError(f"{out} exists, and is not such an output of dqc, so even --force keeps it. Choose another.")
    if not force:
        raise DqcError(f"{out} exists. Pass --force (force=True) to replace it, or choose another folder.")


@contextmanager
def staged_folder(out: Path, marker: str, force: bool, sources: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a folder that takes `out`'s place if the block ends well. It is empty, unless it has a `JOURNAL`."""
    check_output(out, marker, force, sources)
    out = out.resolve()
    staging, retired = (out.with_name(f".{out.name}.{role}") for role in ("partial", "old"))
    with only_writer(out):
        is_resumable = False
        try:
            if retired.exists() and not out.exists():  # A run was killed between its two renames.
                retired.rename(out)
            check_output(out, marker, force, sources)
            for leftover in (retired,) if (staging / JOURNAL).exists() else (retired, staging):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir(exist_ok=True)
            yield staging
            if not (out.exists() and _exchange(staging, out)):
                if out.exists():
                    out.rename(retired)
                staging.rename(out)
        except KeyboardInterrupt:
            is_resumable = (staging / JOURNAL).exists()
            raise
        except OSError as error:
            raise RunError(f"Could not write {out}: {error}. Nothing was replaced; mend that and rerun.") from error
        finally:
            if retired.exists() and not out.exists():
                retired.rename(out)
            for leftover in (retired,) if is_resumable else (retired, staging):
                shutil.rmtree(leftover, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can, so that `second` is never absent."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def only_writer(out: Path) -> Iterator[None]:
    lock = FileLock(out.with_name(f".{out.name}.lock"), timeout=0)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise DqcError(f"Another dqc run is writing {out}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise DqcError(f"Cannot write in {out.parent}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file.
            os.unlink(lock.lock_file)
        lock.release()
