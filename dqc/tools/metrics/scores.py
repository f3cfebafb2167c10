"""Scores, their summaries and their gates, as reports hold them: with a field for each metric."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from dqc.errors import DqcError
from dqc.tools.keywords import Flag, Keyword, Options
from dqc.tools.metrics import METRICS
from dqc.tools.metrics.base import Metric, MetricOptions
from dqc.tools.metrics.statistics import Summary, summarize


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
    """For video, the means over `frames`."""

    frames: list[FrameScore] = []
    fault: str | None = None

    @property
    def severity(self) -> tuple[bool, float]:
        """A fault is worse than any score."""
        return self.fault is not None, self.badness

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
    """Limits on a candidate's mean scores."""

    heading: ClassVar[str] = MetricOptions.heading
    __pydantic_extra__: dict[str, float | None]

    @classmethod
    def keywords(cls) -> list[Keyword]:
        return [
            Keyword(metric.gate, "float | None", None, Flag(float, f"A limit on the mean {metric.title}.", "X"))
            for metric in METRICS
            if metric.has_gate
        ]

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

    def missed(self, scores: Scores) -> Iterator[str]:
        return filter(None, (self.miss(metric, scores) for metric in self.limits))

    def miss(self, metric: Metric, scores: Scores) -> str | None:
        """How the scores miss that metric's gate, if they do."""
        limit, summary = self.limits[metric], scores.of(metric)
        if summary is None:
            return f"{metric.flag} cannot be checked, since {metric.title} applies to none of the outputs"
        if metric.badness(summary.mean) <= metric.badness(limit):
            return None
        return f"mean {metric.title} {summary.mean:.4g} is {'above' if metric.is_distance else 'below'} {limit:g}"

    def is_close_call(self, pairs: Sequence[PairScore], margin: float) -> bool:
        """Whether any limit is within `margin` standard errors of the pairs' score."""
        for metric, limit in self.limits.items():
            scores = [pair.of(metric) for pair in pairs if pair.of(metric) is not None]
            if len(scores) > 1:
                standard_error = statistics.stdev(scores) / math.sqrt(len(scores))
                if abs(limit - statistics.fmean(scores)) < margin * standard_error:
                    return True
        return False

    def text(self) -> str:
        return ", ".join(
            f"{metric.title} {'≤' if metric.is_distance else '≥'} {limit:g}{metric.unit}"
            for metric, limit in self.limits.items()
        )


def faults(pairs: Sequence[PairScore], whose: str = "") -> list[str]:
    counts = Counter(pair.fault for pair in pairs if pair.fault)
    return [f"{count} of {whose}{len(pairs)} outputs: {fault}" for fault, count in counts.items()]
