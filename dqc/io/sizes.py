"""Sizes in bytes, as people read and type them."""

from __future__ import annotations

import re

from dqc.errors import DqcError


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
