"""Which denoising steps a step cache computes."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from dqc.errors import DqcError
from dqc.models.request import MAX_STEP

# Where the gaps are long, the last steps are predicted too, which shortens every gap. That tail is at most these shares
# of a gap and of the run. With 5 to 11 of 28 steps computed, it gains 1 to 6 dB on the toy and on a UNet.
TAIL_OF_GAP, TAIL_OF_RUN = 0.4, 0.1
# The share of the steps that are computed, or those steps, counted from the end if negative.
StepSchedule = float | tuple[int, ...]


def parse_schedule(given: Any) -> StepSchedule | None:
    """None if every step is computed. Text is read as a flag gives it: 0.5, 50%, 0,1,3,-1 or none."""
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


def computed_steps(schedule: StepSchedule, total: int) -> frozenset[int]:
    """A share is spread evenly from the first step. No uneven spacing that was tried did better."""
    if isinstance(schedule, float):
        count = max(int(schedule * total + 0.5), 2)
        last = total - 1 - int(min(TAIL_OF_GAP * (total - 1) / (count - 1), TAIL_OF_RUN * total))
        return frozenset(round(number * last / (count - 1)) for number in range(count))
    if outside := [step for step in schedule if not -total <= step < total]:
        raise DqcError(
            f"step_cache lists step {outside[0]}, but this run has {total} steps, from 0. Run the number of steps "
            "that the list was made for, or give a share such as 0.5, which fits any number."
        )
    return frozenset(step % total for step in schedule)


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
