"""Scores, their summaries and their gates, as reports hold them: with a field for each metric."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

from dqc.errors import DqcError
from dqc.io.words import Gate
from dqc.tools.keywords import Flag, Keyword, Options
from dqc.tools.metrics import METRICS
from dqc.tools.metrics.base import Metric, MetricOptions
from dqc.tools.metrics.statistics import Summary, summarize

# The standard error of the worst of 8 to 100 normal scores, in standard deviations, is 0.6 to 0.4.
ERROR_OF_EXTREME = 0.5


class _Open(BaseModel):
    """It keeps the fields that it does not declare, so a report opens whole whichever metrics wrote it."""

    model_config = ConfigDict(extra="allow")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class _ByMetric(_Open):
    def of(self, metric: Metric) -> Any:
        """None where it was not measured."""
        return getattr(self, metric.name, None)

    @property
    def headline(self) -> Metric:
        return next(metric for metric in METRICS if self.of(metric) is not None)


class FrameScore(_ByMetric):
    """A number for each metric."""

    @property
    def badness(self) -> float:
        return self.headline.badness(self.of(self.headline))


class PairScore(FrameScore):
    """For video, the means over those of `frames` that differ."""

    frames: list[FrameScore] = []
    fault: str | None = None

    @property
    def worst_frame(self) -> int:
        return max(range(len(self.frames)), key=lambda index: self.frames[index].badness, default=0)


class Scores(_ByMetric):
    """A `Summary` for each metric, over the pairs that have it."""

    __pydantic_extra__: dict[str, Annotated[Summary | JsonValue, Field(union_mode="left_to_right")]]

    @staticmethod
    def of_pairs(pairs: Sequence[PairScore], prompts: Sequence[str | None]) -> Scores:
        def summary(metric: Metric) -> Summary | None:
            scored = [(pair.of(metric), prompt) for pair, prompt in zip(pairs, prompts, strict=True)]
            scored = [(score, prompt) for score, prompt in scored if score is not None]
            return summarize(*zip(*scored, strict=True)) if scored else None

        return Scores.model_validate({metric.name: summary(metric) for metric in METRICS})

    @property
    def badness(self) -> float:
        return self.headline.badness(self.of(self.headline).mean)


class Gates(_Open, Options):  # type: ignore[misc]
    """Limits on a candidate's scores."""

    heading: ClassVar[str] = MetricOptions.heading
    __pydantic_extra__: dict[str, float | None]
    gate: Gate = Gate.MEAN

    @classmethod
    def keywords(cls) -> list[Keyword]:
        limits = [
            Keyword(metric.gate, "float | None", None, Flag(float, f"A limit on {metric.title}.", "X"))
            for metric in METRICS
            if metric.has_gate
        ]
        flag = Flag(str, "What the limits hold: the mean, 95 samples in 100, or every one.", Gate.choices())
        return [*limits, Keyword("gate", "str", Gate.MEAN.value, flag)]

    @field_validator("gate", mode="before")
    @classmethod
    def _known_word(cls, given: Any) -> Gate:
        return Gate.parse(given)

    @model_validator(mode="after")
    def _within_range(self) -> Self:
        for metric, limit in self.limits.items():
            low, high = sorted((metric.ideal, metric.worst))
            if not low <= limit <= high:
                raise DqcError(f"{metric.flag} must be between {low} and {high}, not {limit}.")
        return self

    @property
    def limits(self) -> dict[Metric, float]:
        return {metric: limit for metric in METRICS if (limit := getattr(self, metric.gate, None)) is not None}

    def with_defaults(self, scores: Scores) -> Gates:
        """A gate on one output must not let another go unchecked."""
        gated = {metric.is_of_sound for metric in self.limits}
        defaults = {
            metric.gate: metric.default_limit
            for metric in METRICS
            if gated and metric.default_limit and metric.is_of_sound not in gated and scores.of(metric)
        }
        return Gates.model_validate(dict(self) | defaults)

    def notes_on_defaults(self, asked: Gates) -> Iterator[str]:
        for metric, limit in self.limits.items():
            if metric not in asked.limits:
                yield f"{metric.title} has the default limit of {limit:g}{metric.unit}. {metric.flag} sets another."

    def missed(self, pairs: Sequence[PairScore]) -> Iterator[str]:
        for metric, limit in self.limits.items():
            if not (scores := _scores_of(metric, pairs)):
                yield f"{metric.flag} cannot be checked, since {metric.title} applies to none of the outputs"
                continue
            held = metric.differing(scores)
            if metric.is_past(statistic := self._statistic(metric, held), limit):
                among = f" of the {len(held)} outputs that differ" if len(held) < len(scores) else ""
                side = "above" if metric.is_distance else "below"
                yield f"{self.gate} {metric.title} {statistic:.4g}{among} is {side} {limit:g}"

    def severity(self, pair: PairScore) -> tuple[Any, ...]:
        """A pair whose sound is past its limit is among the worst, however close its pictures."""
        return pair.fault is not None, self.count_over([pair]) or 0, pair.badness

    def count_over(self, pairs: Sequence[PairScore]) -> int | None:
        """How many pairs are past any limit, or have a fault."""

        def is_over(pair: PairScore) -> bool:
            scored = ((metric, limit) for metric, limit in self.limits.items() if pair.of(metric) is not None)
            return pair.fault is not None or any(metric.is_past(pair.of(metric), limit) for metric, limit in scored)

        return sum(map(is_over, pairs)) if self.limits else None

    def is_close_call(self, pairs: Sequence[PairScore], margin: float) -> bool:
        """Whether any limit is within `margin` standard errors of the pairs' score."""
        for metric, limit in self.limits.items():
            if len(scores := metric.differing(_scores_of(metric, pairs))) > 1:
                share = 1 / math.sqrt(len(scores)) if self.gate is Gate.MEAN else ERROR_OF_EXTREME
                if abs(limit - self._statistic(metric, scores)) < margin * share * statistics.stdev(scores):
                    return True
        return False

    def text(self) -> str:
        statistic = "" if self.gate is Gate.MEAN else f"{self.gate} "
        return ", ".join(
            f"{statistic}{metric.title} {'≤' if metric.is_distance else '≥'} {limit:g}{metric.unit}"
            for metric, limit in self.limits.items()
        )

    def _statistic(self, metric: Metric, scores: Sequence[float]) -> float:
        if self.gate is Gate.MEAN:
            return statistics.fmean(scores)
        excused = len(scores) // 20 if self.gate is Gate.P95 else 0
        return sorted(scores, key=metric.badness)[-1 - excused]


def _scores_of(metric: Metric, pairs: Sequence[PairScore]) -> list[float]:
    return [pair.of(metric) for pair in pairs if pair.of(metric) is not None]


def faults(pairs: Sequence[PairScore], whose: str = "") -> list[str]:
    counts = Counter(pair.fault for pair in pairs if pair.fault)
    return [f"{count} of {whose}{len(pairs)} outputs: {fault}" for fault, count in counts.items()]
