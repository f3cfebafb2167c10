"""How a report names its inputs and the call that repeats it. Reports get mailed, so they hold no local path."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from dqc.io.public import public_value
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


def without_local_path(word: str) -> str:
    """A word of a command: a value, which may be JSON, alone or after -o or NAME=."""
    found = re.fullmatch(r"((?:-[A-Za-z](?=[/~.]))?(?:[\w-]+=)*)(.*)", word, re.DOTALL)
    assert found is not None
    name, value = found.groups()
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value)
        shown = public_value(parsed)
        return word if shown == parsed else name + json.dumps(shown, ensure_ascii=False)
    return name + ",".join(map(public_value, files_in_list(value)))


def files_in_list(text: str) -> list[str]:
    """A candidate may be several files, with commas between them. Any other comma is part of a name."""
    return re.sub(r"(?i)(\.safetensors|\.sft|\.gguf|@\w+),(?=\S)", "\\1\0", text).split("\0")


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
