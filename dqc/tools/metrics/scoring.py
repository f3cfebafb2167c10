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
CODEC_PADDING_SECONDS = 0.15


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
        pair = baseline.over_checkerboard(), output.over_checkerboard()
        for metric in self.metrics:
            if len(baseline.sound if metric.is_of_sound else baseline.frames):
                scores[metric.name] = list(map(float, metric.measure(*pair)))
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
    if blank.any() and (blank.all() or (blank & ~_blank_frames(baseline)).any()):
        return "blank"
    return _sound_fault(output, baseline)


def _sound_fault(output: Media, baseline: Media) -> str | None:
    if len(output.sound) != len(baseline.sound):
        is_missing = len(output.sound) < len(baseline.sound)
        return "the sound is missing or silent" if is_missing else "sound that the reference lacks"
    for actual, expected in zip(output.sound, baseline.sound, strict=True):
        if actual.is_silent:
            return "silent"
        if len(actual.samples) != len(expected.samples):
            return "the sound has other channels"
        if abs(actual.seconds - expected.seconds) > CODEC_PADDING_SECONDS:
            return "the sound has another length"
    return None


def _blank_frames(media: Media) -> NDArray[np.bool_]:
    """One colour may still show a shape through its alpha."""

    def is_blank(colours: np.ndarray, alpha: np.ndarray) -> bool:
        is_flat = max(np.ptp(colours, axis=(0, 1)).max(), np.ptp(alpha)) <= BLANK_RANGE
        return bool(is_flat or alpha.max() <= BLANK_RANGE)

    return np.fromiter(map(is_blank, media.frames, media.alpha_frames()), bool)
