"""The errors that dqc raises. Each message names the cause and the cure."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Iterable
from functools import cache


class DqcError(Exception):
    """Something that the user can mend."""


class RunError(DqcError):
    """The input was sound but the work failed: a full disk, a compiler fault."""


def suggest(word: str, options: Iterable[str]) -> str:
    """Return ' Did you mean ...?' with the options nearest to `word`, or '' if none is near."""
    near = difflib.get_close_matches(word, list(options), n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def first_line(error: BaseException) -> str:
    """Shorten another library's error to what fits in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


@cache
def warn_once(message: str) -> None:
    """For what would otherwise be said for each layer or each step."""
    logging.getLogger("dqc").warning("%s", message)
