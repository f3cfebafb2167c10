"""Match a recipe's shell-style patterns against layer names, without trying every pattern on every name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from dqc.models.components import qualified

# Greedy between brackets: that may hide some literal text, but never takes a character class for it.
_WILDCARD = re.compile(r"\[.*\]|[*?]", re.DOTALL)


class Patterns:
    """A pattern matches a layer by its name, with or without its component in front.

    Each is indexed by its rarest literal text, and is tried only on the names that contain that text.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: position for position, pattern in enumerate(patterns)}
        literals = {pattern: _WILDCARD.split(pattern) for pattern in self._order}
        uses = Counter(text for texts in literals.values() for text in texts)
        self._by_literal: dict[str, list[str]] = {}
        for pattern, texts in literals.items():
            rarest = min(filter(None, texts), key=lambda text: (uses[text], -len(text)), default="")
            self._by_literal.setdefault(rarest, []).append(pattern)
        self._lengths = {len(text) for text in self._by_literal}

    def matching(self, component: str, name: str) -> list[str]:
        """In the order that they were given."""
        full = qualified(component, name)
        texts = {full[start : start + length] for length in self._lengths for start in range(len(full) - length + 1)}
        candidates = (pattern for text in texts for pattern in self._by_literal.get(text, ()))
        found = (pattern for pattern in candidates if fnmatchcase(name, pattern) or fnmatchcase(full, pattern))
        return sorted(found, key=self._order.__getitem__)

    def last_matching(self, component: str, name: str) -> str | None:
        return next(reversed(self.matching(component, name)), None)

    def layers_matched(self, layers: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
        """For each pattern, the full names of those (component, name) pairs that it matches."""
        matched: dict[str, set[str]] = {pattern: set() for pattern in self._order}
        for component, name in layers:
            for pattern in self.matching(component, name):
                matched[pattern].add(qualified(component, name))
        return matched
