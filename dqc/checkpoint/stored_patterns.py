"""Regular expressions out of a model's files, whose cost is bounded before it is paid."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import regex

from dqc.errors import DqcError

MAX_PATTERN_LENGTH = 2_000
MATCH_SECONDS = 0.5
# Compiling unrolls counted repeats, and nested ones multiply.
_LONG_REPEATS = re.compile(r"\{\d{3}|(\{[^{]*){3}")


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
