"""How a report names its inputs and the call that repeats it. Reports get mailed, so they hold no local path."""

from __future__ import annotations

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from dqc.checkpoint.provenance import public_name
from dqc.planning.recipe import Recipe
from dqc.tools.keywords import Options


def python_call(function: Callable[..., Any], values: Mapping[str, Any]) -> str:
    """Arguments at their defaults are left out. Live objects appear as their type's name."""
    for group in [value for value in values.values() if isinstance(value, Options)]:
        values = {**values, **dict(group)}
    parameters = inspect.signature(function).parameters
    shown = {name: _literal(values[name]) for name in parameters}
    changed = [f"{name}={text}" for name, text in shown.items() if text != _literal(parameters[name].default)]
    return f"dqc.{function.__name__}({', '.join(changed)})"


def without_local_path(text: str) -> str:
    """An absolute path, alone or after NAME=, becomes one from the current folder, or else its last part."""
    found = re.fullmatch(r"((?:[\w-]+=)*)(.+)", text)
    if not found or not (path := Path(os.path.expanduser(found[2]))).is_absolute():
        return text
    is_below = path.is_relative_to(Path.cwd()) and path != Path.cwd() and Path.cwd() != Path(path.anchor)
    return found[1] + (str(path.relative_to(Path.cwd())) if is_below else public_name(str(path)))


def distinct(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def _literal(value: Any) -> str:
    if isinstance(value, Recipe):
        return _literal(value.to_dict())
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str | os.PathLike | torch.device | torch.dtype):
        return repr(without_local_path(str(value)))
    return repr(value) if isinstance(value, int | float | None) else f"<{type(value).__name__}>"
