"""Read text as people save it, and write files and folders that appear whole or not at all."""

from __future__ import annotations

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from dqc.errors import DqcError, RunError

StrPath = str | os.PathLike[str]
MAX_JSON_BYTES = 64 << 20
CACHE_LIMIT_BYTES = 20 * 10**9
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_folder() -> Path:
    return Path(os.environ.get("DQC_CACHE") or platformdirs.user_cache_dir("dqc")).expanduser()


def pruned_cache(name: str, keep: Collection[str] = (), limit: int = CACHE_LIMIT_BYTES) -> Path:
    """A folder in the cache, less the files that were used longest ago, until the rest fit. `keep` always stays."""
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DqcError(
            f"Cannot make {folder}: {error.strerror}. Set DQC_CACHE to a folder that you can write."
        ) from error
    with suppress(OSError):  # Another run may be pruning too.
        used = 0
        for path in sorted(folder.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime):
            used += 0 if path.name in keep else path.stat().st_size
            if used > limit and path.name not in keep:
                path.unlink()
    return folder


def read_text(path: Path, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and turn every kind of line end into a newline."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise DqcError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > max_bytes:
        raise DqcError(f"{path} is larger than the limit of {format_bytes(max_bytes)}. Is it the right file?")
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise DqcError(f"{path} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        raise DqcError(f"{path} is a binary file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise DqcError(f"{path} is not valid JSON ({error}). Restore it, or download it again.") from error
    if not isinstance(value, dict):
        raise DqcError(f"{path} does not hold a JSON object. Restore it, or download it again.")
    return value


def json_text(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def parse_bytes(text: str) -> int:
    """Read a size such as "500MB", "1.5 GB" or "2GiB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise DqcError(f"{text!r} is not a size. Write it like 500MB or 1.5GB.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def write_atomically(path: Path, content: str | bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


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
    """Yield an empty folder that takes `out`'s place if the block ends well."""
    check_output(out, marker, force, sources)
    out = out.resolve()
    staging, retired = (out.with_name(f".{out.name}.{role}") for role in ("partial", "old"))
    with only_writer(out):
        try:
            if retired.exists() and not out.exists():  # A run was killed between its two renames.
                retired.rename(out)
            check_output(out, marker, force, sources)
            for leftover in (staging, retired):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir()
            yield staging
            if out.exists():
                out.rename(retired)
            staging.rename(out)
        except OSError as error:
            raise RunError(f"Could not write {out}: {error}. Nothing was replaced; mend that and rerun.") from error
        finally:
            if retired.exists() and not out.exists():
                retired.rename(out)
            for leftover in (staging, retired):
                shutil.rmtree(leftover, ignore_errors=True)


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
