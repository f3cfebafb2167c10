"""The Python call that repeats a run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dqc.planning.recipe import Recipe


def python_call(function: Callable[..., Any], values: Mapping[str, Any]) -> str:
    """Arguments at their defaults are left out. Live objects appear as their type's name."""
    parameters = inspect.signature(function).parameters
    shown = {name: _literal(values[name]) for name in parameters}
    changed = [f"{name}={text}" for name, text in shown.items() if text != _literal(parameters[name].default)]
    return f"dqc.{function.__name__}({', '.join(changed)})"


def _literal(value: Any) -> str:
    if isinstance(value, Recipe):
        return _literal(value.to_dict())
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, os.PathLike | torch.device | torch.dtype):
        return repr(str(value))
    return repr(value) if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"
