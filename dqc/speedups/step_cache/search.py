"""Search which steps to compute, and how to predict the others, by trying them on a few samples.

It moves whole schedules by their shape, since moving single steps fits the samples' noise. Replaying a recorded run
would cost no calls, but it ranks schedules worse than two real samples do.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from dqc.models.request import current_request
from dqc.speedups.base import Trial
from dqc.speedups.step_cache.history import History
from dqc.speedups.step_cache.mixing import OUTPUT, X0
from dqc.speedups.step_cache.schedule import Spacing, spread
from dqc.speedups.step_cache.setting import Setting

# Every move is tried on the first number of samples, and the best few on the second.
FEW_SAMPLES, MORE_SAMPLES = 2, 4
FINALISTS = 2
POWER_MOVE, SLOPE_MOVE = 0.15, 0.25


@dataclass(frozen=True)
class Shape:
    total: int
    last: int
    power: float
    predict: str
    # None: as suits each gap.
    slope: float | None = None

    def setting(self, count: int) -> dict[str, Any]:
        steps = spread(count, max(self.last, count - 1), self.power)
        slope = {} if self.slope is None else {"slope": self.slope}
        return {"steps": steps, "of": self.total, "predict": self.predict, **slope}


def search(even: Setting, count: int, denoisers: Iterable[nn.Module], trial: Trial) -> list[Setting]:
    """Settings of the best shape, from `count` computed steps down. There are none if `even` was the best."""
    if (history := _history_of_a_trial(even, denoisers, trial)) is None:
        return []
    total, sampler, rule = history.first_step.total, history.samplers[0], history.rule
    spacing, follows_x0 = Spacing.suiting(sampler, rule.is_guided), rule.follows_x0(sampler)
    start = Shape(total, spacing.last_step(count, total), spacing.power, X0 if follows_x0 else OUTPUT)
    usual_slope = rule.slope_after(1 / count, follows_x0)
    can_follow_x0 = all(each.sigmas is not None for each in history.samplers)

    def error(shape: Shape, samples: int = FEW_SAMPLES) -> float:
        setting = shape.setting(count)
        return trial(even if setting == start.setting(count) else setting, samples)

    best, tried = start, [start]
    for moves in _moves(start, usual_slope, can_follow_x0):
        for move in moves:
            tried.append(moved := replace(best, **move))
            if error(moved) < error(best):
                best = moved
                break
    finalists = sorted(tried[1:], key=error)[:FINALISTS]
    errors = {shape: error(shape, MORE_SAMPLES) for shape in (*finalists, start)}
    if errors[start] < math.inf:  # Otherwise the budget ran out, and the few samples decide.
        best = min(reversed(errors), key=errors.__getitem__)
    return [] if best == start else [best.setting(fewer) for fewer in range(count, 1, -1)]


def _moves(start: Shape, usual_slope: float, can_follow_x0: bool) -> Iterator[list[dict[str, Any]]]:
    """For each trait its directions, of which the first that helps is kept. What gains most often comes first."""
    yield [{"last": last} for last in (start.last - 1, start.last + 1) if last < start.total]
    yield [{"slope": round(max(usual_slope + move, 0), 2)} for move in (-SLOPE_MOVE, SLOPE_MOVE)]
    yield [{"power": start.power + move} for move in (POWER_MOVE, -POWER_MOVE)]
    if can_follow_x0:
        yield [{"predict": OUTPUT if start.predict == X0 else X0}]
    yield [{"last": start.last - 2}]


def _history_of_a_trial(even: Setting, denoisers: Iterable[nn.Module], trial: Trial) -> History | None:
    """Only a run shows the sampler and the guidance, which decide what a share stands for."""
    seen: list[History] = []

    def note_history(*unused: Any) -> None:
        if not seen and (request := current_request.get()):
            seen.extend(kept for kept in request.history.values() if isinstance(kept, History))

    with ExitStack() as hooks:
        for denoiser in denoisers:
            hooks.enter_context(denoiser.register_forward_hook(note_history))
        trial(even, FEW_SAMPLES)
    return next(iter(seen), None)
