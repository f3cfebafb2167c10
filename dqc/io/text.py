"""Read text as people save it, write single files whole, and find the cache."""

from __future__ import annotations

import codecs
import json
import os
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.io.sizes import format_bytes

StrPath = str | os.PathLike[str]
MAX_JSON_BYTES = 64 << 20
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
