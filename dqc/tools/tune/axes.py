"""The quality axis that the plots of both goals share: the headline metric, with the budget drawn in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dqc.tools.report import wording
from dqc.tools.report.plots import new_axes
from dqc.tools.tune.schema import Point, Tuning


def metric_name(tuning: Tuning) -> str:
    return "LPIPS" if tuning.lpips else "SSIM"


def score_of(point: Point) -> float:
    return wording.headline_metric(point).mean


def quality_axes(tuning: Tuning, x_label: str, points: Sequence[Point]) -> Any:
    axes = new_axes(x_label, metric_name(tuning))
    if (limit := tuning.gates.max_lpips if tuning.lpips else tuning.gates.min_ssim) is not None:
        axes.axhline(limit, color="0.4", linestyle=":", label="budget")
    if tuning.lpips and all(score_of(point) > 0 for point in points):
        axes.set_yscale("log", nonpositive="mask")
    return axes
