"""Read text as people save it, and JSON as programs do."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from dqc.errors import DqcError
from dqc.io.sizes import format_bytes

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
MAX_JSON_BYTES, MAX_REPORT_BYTES = 25_000_000, 64 << 20
# Each becomes an object of up to 70 bytes. A tensor's entry in a header has ten.
MAX_JSON_ITEMS = 1_000_000
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# No Western word has this many accents in a row, and nearly every word of another script seems to.
FOREIGN_WORD = re.compile(r"[^\x00-\x7f\s]{4}")
FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[\w ]*")


def read_text(path: Path, max_bytes: int) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Excel's Windows-1252, and turn every kind of line end into a newline."""
    import chardet

    raw = _read_bytes(path, max_bytes)
    encoding = chardet.detect(raw, max_bytes=max_bytes, include_encodings=ENCODINGS)["encoding"]
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeError as error:
        raise DqcError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from error
    if encoding == "Windows-1252" and not raw.isascii():  # Other code pages decode as this one too.
        if FOREIGN_WORD.search(text):
            raise DqcError(f"{path} is in a code page that is not Windows-1252. Save it as UTF-8.")
        logger.warning("%s was read as Windows-1252. If its language is not Western European, save it as UTF-8.", path)
    if "\0" in text:
        raise DqcError(f"{path} is a binary file. Save it as UTF-8 text.")
    return _without_fence(text.replace("\r\n", "\n").replace("\r", "\n"))


def _without_fence(text: str) -> str:
    """Text that was copied from a chat or a manual. Its lines keep their numbers."""
    opening = re.match(rf"\s*+{FENCE.pattern}(?=\n)", text)
    if opening is None:
        return text
    body, _, last = text[opening.end() :].rstrip().rpartition("\n")
    return "\n" * opening[0].count("\n") + body if FENCE.fullmatch(last) else text


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError`."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(raw.count, b",[{")) > MAX_JSON_ITEMS:
        raise ValueError(f"it lists more than {MAX_JSON_ITEMS:,} items, which is dqc's limit")
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def read_json_object(path: Path, is_bounded: bool = True) -> dict[str, Any]:
    """Only a report, which grows with its samples, may be read without the bounds."""
    try:
        value = (
            parse_json(_read_bytes(path, MAX_JSON_BYTES))
            if is_bounded
            else json.loads(_read_bytes(path, MAX_REPORT_BYTES))
        )
    except (ValueError, RecursionError) as error:
        raise DqcError(f"{path} is not valid JSON ({error}). Restore it, or download it again.") from error
    if not isinstance(value, dict):
        raise DqcError(f"{path} does not hold a JSON object. Restore it, or download it again.")
    return value


def json_text(value: object, allow_nan: bool = False) -> str:
    return json.dumps(value, indent=2, allow_nan=allow_nan) + "\n"


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise DqcError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > max_bytes:
        raise DqcError(f"{path} is larger than the limit of {format_bytes(max_bytes)}. Is it the right file?")
    return raw
