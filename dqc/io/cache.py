"""The one keyed cache: work that is worth keeping, and that can be done again if it is lost.

An entry is one file, which appears whole and ends in its own checksum. A damaged one is removed with a warning and
reads as absent, so callers need no error handling of their own.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import xxhash
from filelock import FileLock

from dqc.errors import RunError
from dqc.io.disk import remove_abandoned_writes, write_atomically
from dqc.io.keys import entry_version, key_of

logger = logging.getLogger(__name__)
T = TypeVar("T")

LIMIT_BYTES = 20 * 10**9
SUFFIX = ".entry"
_CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("DQC_CACHE") or platformdirs.user_cache_dir("dqc")).expanduser()


@dataclass(frozen=True)
class Entry:
    """The checksum trails the content, so a shared library can be opened at `path` once `read` has passed it."""

    path: Path

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        content = stored[:-_CHECKSUM_BYTES]
        is_whole = xxhash.xxh3_128_digest(content) == stored[-_CHECKSUM_BYTES:]
        if not is_whole:
            logger.warning("The cached file %s is damaged, so its work is done again.", self.path)
        with suppress(OSError):  # A cache may be read-only.
            os.utime(self.path) if is_whole else self.path.unlink()
        return content if is_whole else None

    def write(self, content: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            _tidy_once(self.path.parent)
            write_atomically(self.path, content + xxhash.xxh3_128_digest(content))
        except OSError as error:
            is_shared = self.path.is_relative_to(cache_folder())
            cure = "Make room there, or set DQC_CACHE to another folder" if is_shared else "Make room there"
            raise RunError(f"Could not keep work in {self.path.parent}: {error.strerror}. {cure}.") from error

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def locked(self) -> AbstractContextManager[None]:
        return _locked(self.path.with_suffix(".lock"))

    def read_json(self) -> Any:
        return None if (content := self.read()) is None else json.loads(content)

    def write_json(self, value: object) -> None:
        self.write(json.dumps(value).encode())


@dataclass(frozen=True)
class Cache:
    """A folder of entries: one under DQC_CACHE, or any other, such as a run's work folder."""

    folder: Path
    # Says which upgrades of dqc its entries outlast: see `entry_version`.
    kind: str = "code"

    @classmethod
    def named(cls, name: str) -> Cache:
        return cls(cache_folder() / name, kind=name)

    def entry(self, *key: Any) -> Entry:
        """`key` is all that decides the content."""
        return Entry(self.folder / f"{key_of(entry_version(self.kind), key)}{SUFFIX}")

    def remember(self, key: Any, compute: Callable[[], T]) -> T:
        """A JSON value, computed by one process at a time. A cache that cannot be written costs only a warning."""
        entry = self.entry(key)
        if (value := entry.read_json()) is not None:
            return value
        with self.locked():
            if (value := entry.read_json()) is None:
                value = compute()
                try:
                    entry.write_json(value)
                except RunError as error:
                    logger.warning("%s Until then, each start does that work again.", error)
        return value

    def locked(self) -> AbstractContextManager[None]:
        """Against other threads and processes, so that replicas agree and do not time each other's load."""
        return _locked(self.folder / "lock")

    def prune(self, keep: Collection[Entry] = (), limit: int = LIMIT_BYTES) -> None:
        """Remove the entries that were used longest ago, until those beside `keep` fit in `limit`."""
        with suppress(OSError):  # Another run may be pruning too.
            others = set(self.folder.glob(f"*{SUFFIX}")) - {entry.path for entry in keep}
            used = 0
            for path in sorted(others, key=lambda path: -path.stat().st_mtime):
                used += path.stat().st_size
                if used > limit:
                    path.unlink()


@cache
def _tidy_once(folder: Path) -> None:
    remove_abandoned_writes(folder, SUFFIX)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # Then nothing can be written either, which `write` reports.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
        yield
