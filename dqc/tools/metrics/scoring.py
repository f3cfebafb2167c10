"""Score one pair of outputs."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dqc.errors import DqcError
from dqc.generation.media import Media
from dqc.tools.metrics import METRICS
from dqc.tools.metrics.base import Metric, MetricOptions, Unavailable
from dqc.tools.metrics.scores import FrameScore, Gates, PairScore

logger = logging.getLogger(__name__)
# A frame whose every channel varies by no more than this many levels shows nothing.
BLANK_RANGE = 2


@dataclass(frozen=True)
class Scorer:
    # Those that can be measured here.
    metrics: list[Metric]
    # Why the others cannot.
    notes: list[str]

    @classmethod
    def create(cls, gates: Gates, options: MetricOptions, device: torch.device, may_download: bool = True) -> Scorer:
        scorer = cls([], [])
        for metric in METRICS:
            try:
                scorer.metrics.append(metric.prepared(options, device, may_download))
            except Unavailable as error:
                if metric in gates.limits:
                    raise DqcError(f"{metric.flag} cannot be checked. {error}") from error
                logger.warning("%s", error)
                scorer.notes.append(str(error))
        return scorer

    @property
    def setups(self) -> dict[str, Any]:
        return {metric.name: metric.setup for metric in self.metrics if metric.setup}

    def score(self, name: str, baseline: Media, output: Media) -> PairScore:
        if baseline.frames.shape != output.frames.shape:
            sizes = [f"{len(f)} × {f.shape[2]}×{f.shape[1]} px" for f in (output.frames, baseline.frames)]
            raise DqcError(f"{name} is {sizes[0]}, but the reference is {sizes[1]}. Make both at one size.")
        scores: dict[str, list[float]] = {metric.name: [] for metric in METRICS}
        scores |= {metric.name: list(map(float, metric.measure(baseline, output))) for metric in self.metrics}
        by_frame = {metric.name: scores[metric.name] for metric in METRICS if metric.is_by_frame}
        frames = [
            FrameScore(**{name: values[index] if values else None for name, values in by_frame.items()})
            for index in range(len(output.frames))
        ]
        means = {metric.name: metric.of_pair(scores[metric.name]) for metric in METRICS}
        return PairScore(frames=frames if len(frames) > 1 else [], fault=fault_of(output, baseline), **means)


def fault_of(output: Media, baseline: Media) -> str | None:
    """A fade to black is no fault, so single frames count only where the baseline shows something."""
    if not output.finite:
        return "NaN or Inf"
    blank = _blank_frames(output)
    return "blank" if blank.all() or (blank & ~_blank_frames(baseline)).any() else None


def _blank_frames(media: Media) -> NDArray[np.bool_]:
    return np.asarray(np.ptp(media.frames, axis=(1, 2)).max(axis=-1) <= BLANK_RANGE)
