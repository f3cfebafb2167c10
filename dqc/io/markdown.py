"""Markdown in which people's names and prompts stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """It becomes no markup, link or mention."""
    return entities(text, r"[&<>|*`\\~$@#]|\](?=\()|(?<!\w)_|_(?!\w)")


def entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return table_of_markup(list(map(plain, header)), (list(map(plain, row)) for row in rows))


def table_of_markup(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def fenced(lines: str, language: str = "") -> str:
    """The fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}{language}\n{lines}{fence}"
