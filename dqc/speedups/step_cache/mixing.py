"""The mathematics of the step cache: what the sampler is handed on each step, as a mix of the computed outputs.

It is planned before the loop, from the sampler alone. So every branch of guidance gets the same mix, and mixing the
branches gives the mix of their guided sum. Each computed step does three things:

1. It draws a curve through the last few computed outputs, back over the skipped steps and on to the next computed one.
2. It allows for the denoiser having seen a latent that was off that curve's path.
3. It corrects. The sampler has used earlier guesses for the skipped steps. What those put wrongly into the latent is
   taken out again over the steps until the next computed one, which costs no call of the denoiser.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from dqc.errors import DqcError
from dqc.models.sampler import Sampler, euler_weights

X0, OUTPUT = "x0", "output"
# How many computed outputs a curve goes through, and how many a mix may need.
KNOTS, KEPT = 4, 5
# The gap, as a share of the run, at which a trend is followed at half its slope. Guidance bends trends sooner.
REACH, GUIDED_REACH = 0.27, 0.2
# How far a flow's velocity is taken to follow a change of the latent. Guidance pulls it back harder.
PULL, GUIDED_PULL = 0.3, 3.0
# While the noise is high, guidance instead pushes a small change further: the picture is still being chosen. The push
# turns into the pull as a flow's noise falls between these levels, and as the longest gap, which leaves a larger
# change, grows between these shares of the run. With 7 to 14 of 28 steps, the two gain 1 to 2 dB on the toy.
PUSHED_LEVELS, PUSHED_GAPS = (0.6, 0.85), (0.18, 0.25)
# Outputs are joined by straight lines across longer gaps than this, where a spline loses up to 1 dB on the toy.
LONGEST_CURVED_GAP = 2


@dataclass(frozen=True)
class Rule:
    """How skipped steps are predicted. None: as suits the sampler and the guidance."""

    predict: str | None = None
    # The share of the last trend that is followed.
    slope: float | None = None
    is_guided: bool = False

    def follows_x0(self, sampler: Sampler) -> bool:
        """A flow is trained to run straight, so its velocity is the smoother, until guidance bends it."""
        if self.predict == X0 and sampler.sigmas is None:
            raise DqcError(
                "step_cache cannot predict x0 here: that needs a model that returns a flow's velocity or the noise, "
                "and in a loop of your own its sigmas. Remove `predict` from step_cache."
            )
        is_suited = sampler.sigmas is not None and (self.is_guided or not sampler.is_flow)
        return self.predict == X0 if self.predict else is_suited

    def slope_after(self, gap: float, follows_x0: bool) -> float:
        reach = GUIDED_REACH if self.is_guided else REACH if follows_x0 else math.inf
        return 1 / (1 + (gap / reach) ** 2) if self.slope is None else self.slope


@functools.lru_cache(maxsize=64)
def mixes(sampler: Sampler, computed: tuple[int, ...], rule: Rule) -> np.ndarray:
    """[timesteps, computed]. A row sums to 1, and uses the last `KEPT` outputs up to its own timestep."""
    weights, total = sampler.weights, len(sampler.times)
    follows_x0 = rule.follows_x0(sampler)
    pull = _pull(sampler, computed, rule) if follows_x0 else np.zeros(total)
    # What the sampler gets, and the best guess so far at what it would have got with no step skipped.
    handed, guessed = np.zeros((2, total, len(computed)))
    for number, (now, end) in enumerate(itertools.pairwise((*computed, total))):
        handed[now, number] = guessed[now, number] = 1
        recent = computed[max(number + 1 - KNOTS, 0) : number + 1]
        # A second-order sampler visits each time twice, and the later visit is the closer.
        knots = sorted({sampler.times[place]: place for place in recent}.values())
        curve = _curve(sampler, knots, end, rule, follows_x0)
        # The oldest gap was drawn better before, with a knot on its far side.
        start = knots[1] if len(knots) == KNOTS else knots[0]
        redrawn = [place for place in range(start, end) if place in knots or place not in recent]
        curve, guessed[redrawn] = curve[np.subtract(redrawn, knots[0])], 0

        # on_path = output - response @ (handed - guessed), where `guessed` is itself the curve through `on_path`.
        response = pull[knots, None] * weights[knots]
        known = np.equal.outer(knots, computed) - response @ (handed - guessed)
        guessed[redrawn] = curve @ np.linalg.solve(np.eye(len(knots)) - response[:, redrawn] @ curve, known)
        handed[now:end] = guessed[now:end]

        # Aiming at the next latent alone would make a multistep sampler ring, so the last one counts too.
        targets = weights[[end, total]]
        effect = targets[:, now:end].sum(1)
        if effect.any():
            handed[now:end] += effect @ targets @ (guessed - handed) / (effect @ effect)
        oldest = max(number + 1 - KEPT, 0)
        handed[now:end, oldest] += handed[now:end, :oldest].sum(1)
        handed[now:end, :oldest] = 0
    return handed


def _curve(sampler: Sampler, knots: list[int], end: int, rule: Rule, follows_x0: bool) -> np.ndarray:
    """[timesteps from the first knot to `end`, knots]: each output as a mix of those at the knots."""
    span, places = slice(knots[0], end), np.subtract(knots, knots[0])
    times = sampler.times[span]
    if follows_x0:  # By the count of steps, since a schedule puts its steps where x0 changes.
        times = np.cumsum(np.diff(times, prepend=times[0]) != 0, dtype=float)
    curve = np.ones((len(times), 1))
    if len(knots) > 1:
        slope = rule.slope_after((knots[-1] - knots[-2]) / len(sampler.times), follows_x0)
        curve = _through(times, places, slope, math.inf if follows_x0 else LONGEST_CURVED_GAP)
    if not follows_x0:
        return curve
    # x0 = latent - sigma * output, and the latent is a sum of the outputs: what it was at the first knot drops out.
    assert sampler.sigmas is not None
    sigmas = sampler.sigmas[span]
    outputs = np.linalg.solve(euler_weights(np.diff(sigmas, append=0))[:-1] - np.diag(sigmas), curve)
    return outputs @ np.linalg.inv(outputs[places])


def _through(times: np.ndarray, knots: np.ndarray, slope: float, longest_curved_gap: float) -> np.ndarray:
    """A natural cubic spline or straight lines between the knots, and a straight line after them."""
    times = (times - times[0]) / np.ptp(times)
    curve = np.zeros((len(times), len(knots)))
    spline = _spline(times, knots)
    for number, (left, right) in enumerate(itertools.pairwise(knots)):
        along = (times[left:] - times[left]) / (times[right] - times[left])
        along[right - left :] = 1 + slope * (along[right - left :] - 1)
        curve[left:] = 0
        curve[left:, number], curve[left:, number + 1] = 1 - along, along
        if right - left <= longest_curved_gap:
            curve[left:right] = spline[left:right]
    return curve


def _spline(times: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """A natural cubic spline is a line plus a sum of |distance|³ from each knot."""
    line = np.stack([np.ones_like(times), times], 1)
    basis = np.hstack([np.abs(times[:, None] - times[knots]) ** 3, line])
    conditions = np.vstack([basis[knots], np.hstack([line[knots].T, np.zeros((2, 2))])])
    return basis @ np.linalg.inv(conditions)[:, : len(knots)]


def _pull(sampler: Sampler, computed: tuple[int, ...], rule: Rule) -> np.ndarray:
    """The change of each output for a change of its latent."""
    assert sampler.sigmas is not None
    levels = sampler.sigmas if sampler.is_flow else sampler.sigmas / (1 + sampler.sigmas)
    pull = np.full_like(levels, PULL)
    if rule.is_guided:
        longest_gap = np.diff(computed).max(initial=0) / len(levels)
        pushed = np.interp(levels, PUSHED_LEVELS, (0, 1)) * np.interp(longest_gap, PUSHED_GAPS, (1, 0))
        pull = GUIDED_PULL * (1 - 2 * pushed)
    if sampler.is_flow:
        return pull
    signal = 1 - levels  # The same denoiser, with the noise as its output.
    return signal * (1 + pull * signal)
