"""Means with bootstrap intervals."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from pydantic import BaseModel

RESAMPLES, BATCH = 2000, 100
# With fewer, even a clean sweep happens by chance more often than one time in twenty.
MIN_INDEPENDENT = 6


class Summary(BaseModel):
    mean: float
    min: float
    max: float
    # The 95% interval of the mean. None for a single sample.
    interval: tuple[float, float] | None


def summarize(values: Sequence[float], prompts: Sequence[Hashable]) -> Summary:
    """Seeds of one prompt resemble each other, so whole prompts are resampled wherever there are enough of them."""
    import numpy as np
    from scipy.stats import bootstrap

    groups: dict[Hashable, list[float]] = {}
    for prompt, value in zip(prompts, values, strict=True):
        groups.setdefault(prompt, []).append(value)
    units = np.array([np.mean(group) for group in groups.values()] if len(groups) >= MIN_INDEPENDENT else values)
    interval = None
    if len(units) > 1:
        result = bootstrap((units,), np.mean, n_resamples=RESAMPLES, batch=BATCH, method="percentile", rng=0)
        interval = result.confidence_interval
    return Summary(mean=float(np.mean(values)), min=min(values), max=max(values), interval=interval)


def sign_of(differences: Summary, count: int) -> int:
    """-1 or 1 if the mean of `count` paired differences is clearly below or above zero, else 0."""
    if count < MIN_INDEPENDENT or differences.interval is None:
        return 0
    low, high = differences.interval
    return (low > 0) - (high < 0)
