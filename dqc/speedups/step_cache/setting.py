"""What a recipe or a flag may say after `step_cache`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dqc.errors import DqcError, suggest
from dqc.io.documents import parse_yaml
from dqc.models.request import MAX_STEP
from dqc.speedups.step_cache.mixing import OUTPUT, X0

# The share of the steps that are computed, or those steps, counted from the end if negative.
Steps = float | tuple[int, ...]
# The steps alone, or with others of `KEYS`.
Setting = Steps | dict[str, Any]
KEYS = ("steps", "of", "predict", "slope")
MAX_SLOPE = 2


def parse_setting(given: Any) -> Setting | None:
    """None if every step is computed. Text is read as a flag gives it: 0.5, 50%, 0,1,3,-1, none or {steps: 0.5}."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = parse_yaml(given)
        except (ValueError, RecursionError):
            raise DqcError(f"step_cache cannot be {given!r:.80}. Write it as {{steps: 0.5, predict: x0}}.") from None
    if not isinstance(given, Mapping):
        return _steps(given)
    keys = _tidy_keys(given)
    if "steps" not in keys:
        raise DqcError("step_cache does not say which steps to compute. Add `steps`: a share such as 0.5, or a list.")
    steps = _steps(keys.pop("steps"))
    if "of" in keys:
        _check_total(keys["of"], steps)
    if "predict" in keys:
        keys["predict"] = _predicted(keys["predict"])
    if "slope" in keys:
        keys["slope"] = _slope(keys["slope"])
    return {"steps": steps, **keys} if keys and steps else steps


def keys_of(setting: Setting) -> dict[str, Any]:
    return setting if isinstance(setting, dict) else {"steps": setting}


def _tidy_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in given.items():
        if (name := str(key).strip().lower()) not in KEYS:
            raise DqcError(f"step_cache has no key {key!r:.80}.{suggest(name, KEYS)} Known: {', '.join(KEYS)}.")
        if name in keys:
            raise DqcError(f"step_cache has the key {name!r} twice. Merge the two entries.")
        keys[name] = value
    return {name: keys[name] for name in KEYS if keys.get(name) is not None}


def _steps(given: Any) -> Steps | None:
    value = _from_text(given) if isinstance(given, str) else given
    if value is None or value is False:
        return None
    if type(value) in (int, float) and 0 < value <= 1:
        return None if value == 1 else float(value)
    if not isinstance(value, list | tuple) or not all(type(step) is int and abs(step) <= MAX_STEP for step in value):
        raise DqcError(
            f"step_cache cannot be {given!r:.80}. Write the share of the steps to compute, such as 0.5, "
            "or a list of them, such as [0, 1, 3, -1]."
        )
    if 0 not in value:
        raise DqcError("step_cache must compute the first step, since nothing comes before it. Add 0 to the list.")
    return tuple(sorted(set(value), key=lambda step: (step < 0, step)))


def _check_total(total: Any, steps: Steps | None) -> None:
    if not isinstance(steps, tuple):
        raise DqcError("step_cache's `of` goes with a list of steps. A share fits any number of them, so remove it.")
    if type(total) is not int or total > MAX_STEP or not all(-total <= step < total for step in steps):
        raise DqcError(
            f"step_cache's `of` cannot be {total!r:.80}. "
            "Write the number of steps that the list was made for, which holds every one of them, counted from 0."
        )


def _predicted(given: Any) -> str:
    if (word := str(given).strip().lower()) not in (X0, OUTPUT):
        raise DqcError(f"step_cache cannot predict {given!r:.80}. Choose {X0} or {OUTPUT}, or leave `predict` out.")
    return word


def _slope(given: Any) -> float:
    if type(given) not in (int, float) or not 0 <= given <= MAX_SLOPE:
        raise DqcError(
            f"step_cache's slope cannot be {given!r:.80}. Write a number from 0 to {MAX_SLOPE}, such as 0.5."
        )
    return float(given)


def _from_text(text: str) -> Any:
    word = text.strip().lower()
    if re.fullmatch(r"[01]?,\d+", word):
        raise DqcError(
            f"step_cache {word:.40} could be a share or a list of steps. "
            f"Write {word.replace(',', '.'):.40} for the share, or [{word:.40}] for the list."
        )
    with suppress(ValueError, RecursionError):
        if word.endswith("%"):
            return float(word[:-1].replace(",", ".")) / 100
        if "," in word or word.startswith("["):
            return json.loads(f"[{word.strip('[],')}]")
        return None if word == "none" else float(word)
    return text
