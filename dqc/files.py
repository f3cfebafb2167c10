"""Read text as people save it, write single files whole, and find the cache."""

from __future__ import annotations

import codecs
import json
import os
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from dqc.errors import DqcError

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
