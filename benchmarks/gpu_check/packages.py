"""Find every missing package in one go, from metadata alone."""

from __future__ import annotations

import tomllib
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
FOR_THE_CHECK = ("pytest", "hypothesis", "pytest-xdist", "torchao")
# Without torchao there is no rival, and without pytest-xdist the tests run one by one. No part uses the others.
DISPENSABLE = ("torchao", "pytest-xdist", "lpips", "gguf", "chardet", "ruamel-yaml")


def missing() -> dict[str, str]:
    """Package -> what needs it, for dqc's dependencies, the check's own, and all of theirs."""
    wanted, seen, absent = _direct(), set(), {}
    while wanted:
        name, needed_by = wanted.pop(0)
        if name not in seen:
            seen.add(name)
            try:
                wanted += [(own, name) for own in _names(requires(name) or [])]
            except PackageNotFoundError:
                absent[name] = needed_by
    return absent


def is_essential(name: str) -> bool:
    """A library often runs without one of its own dependencies, so lacking those is worth a try."""
    return name not in DISPENSABLE and name in dict(_direct())


def _direct() -> list[tuple[str, str]]:
    declared = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]["dependencies"]
    return [*((name, "dqc") for name in _names(declared)), *((name, "this check") for name in FOR_THE_CHECK)]


def _names(lines: list[str]) -> list[str]:
    try:
        from packaging.requirements import Requirement
        from packaging.utils import canonicalize_name
    except ImportError:
        raise SystemExit("Missing: packaging, which finds what else is. Install it: pip install packaging") from None
    found = map(Requirement, lines)
    return [canonicalize_name(one.name) for one in found if one.marker is None or one.marker.evaluate({"extra": ""})]
