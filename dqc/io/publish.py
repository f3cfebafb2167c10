"""The one way to write an output: build it under a hidden name, sync it, then rename it into place.

An output has one writer, never overlaps an input, and replaces only files that dqc wrote. It is either a folder that
changes in one step (`publish_folder`), or a file with its companions in a folder that is not dqc's (`publish_files`).
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from dqc.errors import DqcError, RunError
from dqc.io.disk import files_in, inherit_access, sync_all, write_atomically

WORK = ".dqc-work"
# Written once the staged files are complete. It lists the earlier files that they replace.
_COMMIT = ".dqc-commit.json"
_AT_CWD, _RENAME_EXCHANGE = -100, 2

# Lists the files of the earlier output that dqc wrote, relative to its folder, or raises if it may not be replaced.
EarlierFiles = Callable[[], Collection[str]]


@dataclass(frozen=True)
class Staging:
    # What is written here becomes the output.
    folder: Path

    @classmethod
    def beside(cls, target: Path) -> Staging:
        return cls(target.with_name(f".{target.name}.partial"))

    @property
    def work(self) -> Path:
        """What an interrupted run leaves for the next one to resume from. It is never published."""
        return self.folder / WORK

    @property
    def files(self) -> list[str]:
        return [name for name in files_in(self.folder) if not name.startswith((WORK, _COMMIT))]

    def clear(self) -> None:
        """Remove all but `work`."""
        for path in self.folder.iterdir() if self.folder.exists() else ():
            if path != self.work:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def discard(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        self.clear()


@contextmanager
def publish_folder(out: Path, earlier: EarlierFiles, inputs: Collection[Path] = ()) -> Iterator[Staging]:
    """The staged folder takes `out`'s place if the block ends well. The user's own files in `out` stay.

    Staged files outlive a failure if there is `work`, which must say how far they can be trusted. Only a refusal of
    the input drops them, and only if this run began them.
    """
    out = out.resolve()
    staging, retired = Staging.beside(out), out.with_name(f".{out.name}.old")
    refuse_overlap(out, inputs)
    if Path.cwd().is_relative_to(out):
        raise DqcError(f"The output {out} holds the current folder. Name a new folder inside it.")
    with only_writer(out), _errors_of(out):
        was_begun = is_worth_keeping = staging.work.exists()
        try:
            _settle(retired, out)
            earlier()
            if not was_begun:
                staging.clear()
            staging.folder.mkdir(exist_ok=True)
            inherit_access(out, staging.folder)
            is_worth_keeping = True
            try:
                yield staging
            except DqcError as error:
                is_worth_keeping = was_begun or isinstance(error, RunError)
                raise
            replaced = set(earlier())
            _require_free_names(staging, out, replaced)
            sync_all(staging.folder / name for name in staging.files)
            # Before the user's files are linked in, which a resumed run would take for its own.
            shutil.rmtree(staging.work, ignore_errors=True)
            for path in sorted(staging.folder.rglob("*")):
                inherit_access(out / path.relative_to(staging.folder), path)
            _link_strangers(out, replaced, staging)
            if not (out.exists() and _exchange(staging.folder, out)):
                if out.exists():
                    out.rename(retired)
                staging.folder.rename(out)
        finally:
            _settle(retired, out)
            if not (is_worth_keeping and staging.work.exists()):
                shutil.rmtree(staging.folder, ignore_errors=True)


@contextmanager
def publish_files(
    target: Path, earlier: EarlierFiles, inputs: Collection[Path] = (), *, is_index: bool = False, writes: bool = True
) -> Iterator[Staging]:
    """The staged files move into `target`'s folder if the block ends well, `target` last.

    A run that is killed among those renames is finished by the next. An index, which vouches for its companions, is
    absent meanwhile. `work` outlives any error. Under `torchrun`, one rank `writes`, and the others only use `work`.
    """
    target = target.parent.resolve() / target.name
    staging, folder = Staging.beside(target), target.parent
    refuse_overlap(target, inputs)
    with only_writer(target) if writes else nullcontext(), _errors_of(target):
        if writes:
            _move_into_place(staging, target, is_index)
            earlier()
            staging.clear()
        staging.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it replaces may be private.
        try:
            yield staging
            if writes:
                replaced = set(earlier())
                _require_free_names(staging, folder, replaced)
                sync_all(staging.folder / name for name in staging.files)
                for name in staging.files:
                    inherit_access(folder / name, staging.folder / name)
                write_atomically(staging.folder / _COMMIT, json.dumps(sorted(replaced - set(staging.files))))
                _move_into_place(staging, target, is_index)
            shutil.rmtree(staging.work, ignore_errors=True)
        finally:
            if writes:
                _move_into_place(staging, target, is_index)  # Even after Ctrl-C, no parts of two outputs remain.
                staging.clear()
            with suppress(OSError):
                staging.folder.rmdir()


def only_with_force(target: Path, force: bool) -> EarlierFiles:
    """For a file that the user names, and whose content cannot say whose it is."""

    def earlier() -> list[str]:
        if target.exists() and not force:
            raise DqcError(f"{target} exists. Pass --force (force=True) to replace it, or choose another name.")
        return [target.name]

    return earlier


def refuse_file_name(folder: Path, suffixes: Collection[str], cure: str) -> None:
    if folder.suffix.lower() in suffixes and not folder.is_dir():
        raise DqcError(f"{folder} is named like a file, but this output is a folder. {cure}")


def refuse_overlap(out: Path, inputs: Collection[Path]) -> None:
    for source in map(Path.resolve, inputs):
        if out.is_relative_to(source) or source.is_relative_to(out):
            raise DqcError(f"The output {out} overlaps the input {source}. Choose a folder outside it.")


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


@contextmanager
def _errors_of(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {out}: {error}. Mend that and run again.") from error


def _require_free_names(staging: Staging, folder: Path, replaced: Collection[str]) -> None:
    for name in staging.files:
        if name not in replaced and os.path.lexists(folder / name):
            raise _stranger_in_the_way(folder / name)


def _stranger_in_the_way(path: Path) -> DqcError:
    return DqcError(f"{path} exists, and dqc did not write it, so it stays. Move it, or choose another output.")


def _settle(retired: Path, out: Path) -> None:
    """Where folders cannot be swapped, a run may have stopped between its two renames."""
    if retired.exists() and not out.exists():
        retired.rename(out)
    shutil.rmtree(retired, ignore_errors=True)


def _link_strangers(out: Path, ours: set[str], staging: Staging) -> None:
    """Put the user's files into the new folder as well, so that they are in `out` at every moment."""
    our_folders = {parent for name in ours for parent in Path(name).parents}
    for path in sorted(out.rglob("*")):
        name = path.relative_to(out)
        twin = staging.folder / name
        if path.is_dir() and not path.is_symlink():
            if name not in our_folders:
                twin.mkdir(parents=True, exist_ok=True)
                shutil.copystat(path, twin)
            elif not twin.exists() and _holds_strangers(path, out, ours):
                twin.mkdir(parents=True)
                inherit_access(path, twin)
        elif name.as_posix() not in ours:
            if os.path.lexists(twin):
                raise _stranger_in_the_way(path)
            twin.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, twin, follow_symlinks=False)
            except OSError:  # Not every file system has links.
                shutil.copy2(path, twin, follow_symlinks=False)


def _holds_strangers(folder: Path, out: Path, ours: set[str]) -> bool:
    return any((folder / name).relative_to(out).as_posix() not in ours for name in files_in(folder))


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can, so that `second` is never absent."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_CWD, bytes(first), _AT_CWD, bytes(second), _RENAME_EXCHANGE) == 0


def _move_into_place(staging: Staging, target: Path, is_index: bool) -> None:
    """It does nothing before the commit, and may be repeated after it."""
    commit, folder = staging.folder / _COMMIT, target.parent
    if not commit.exists():
        return
    if is_index and (staging.folder / target.name).exists():
        target.unlink(missing_ok=True)
    for stale in (folder / name for name in json.loads(commit.read_text())):
        stale.unlink(missing_ok=True)
        with suppress(OSError):  # Only a folder that this leaves empty.
            stale.parent.rmdir()
    for name in sorted(staging.files, key=lambda name: name == target.name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging.folder / name).replace(folder / name)
    commit.unlink()
