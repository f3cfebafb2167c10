"""Find every missing package in one go, from metadata alone."""

from __future__ import annotations

import tomllib
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
FOR_THE_CHECK = ("pytest", "hypothesis", "pytest-xdist", "torchao")
# No part runs without these. Lacking any other costs some rows at most, so the check goes on.
ESSENTIAL = (
    *("accelerate", "diffusers", "filelock", "fsspec", "huggingface-hub", "numpy", "pillow", "platformdirs", "psutil"),
    *("pydantic", "pydantic-core", "safetensors", "torch", "transformers", "xxhash"),
    *("fasteners", "lazy-loader", "nvidia-ml-py", "regex"),
)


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
