"""JSON and regular expressions out of a model's files, whose cost is bounded before it is paid."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import regex

from dqc.errors import DqcError

# Each becomes an object of up to 70 bytes. A tensor's entry in a header has ten.
MAX_JSON_ITEMS = 1_000_000
MAX_JSON_BYTES = 25_000_000
MAX_PATTERN_LENGTH = 2_000
MATCH_SECONDS = 0.5
# Compiling unrolls counted repeats, and nested ones multiply.
_LONG_REPEATS = re.compile(r"\{\d{3}|(\{[^{]*){3}")


def parse_json(text: str | bytes) -> Any:
    """Raises `ValueError`."""
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(raw.count, b",[{")) > MAX_JSON_ITEMS:
        raise ValueError(f"it lists more than {MAX_JSON_ITEMS:,} items, which is dqc's limit")
    try:
        return json.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def read_settings(path: Path) -> dict[str, Any]:
    """A config or an index."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JSON_BYTES + 1)
        if len(raw) > MAX_JSON_BYTES:
            raise ValueError(f"it has more than {MAX_JSON_BYTES:,} bytes, which is dqc's limit")
        value = parse_json(raw)
    except OSError as error:
        raise DqcError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise DqcError(f"{path} is not valid JSON ({error}). Restore it, or download it again.") from error
    if not isinstance(value, dict):
        raise DqcError(f"{path} does not hold a JSON object. Restore it, or download it again.")
    return value


def matches(pattern: str, name: str) -> bool:
    """From the start of `name`. Raises `ValueError` at a malformed pattern."""
    try:
        return _compiled(pattern).match(name, timeout=MATCH_SECONDS) is not None
    except TimeoutError as error:
        raise DqcError(
            f"The file's pattern {pattern!r:.80} takes too long to match. Do not trust this copy."
        ) from error


@lru_cache(maxsize=4096)  # A LoRA may have a pattern for each layer.
def _compiled(pattern: str) -> Any:
    if len(pattern) > MAX_PATTERN_LENGTH or _LONG_REPEATS.search(pattern):
        raise ValueError(f"the pattern {pattern!r:.80} is too long")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} is malformed") from error
