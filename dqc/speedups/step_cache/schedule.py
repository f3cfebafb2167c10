"""Which denoising steps a step cache computes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dqc.errors import DqcError
from dqc.models.sampler import Sampler
from dqc.speedups.step_cache.setting import Setting, keys_of


class Spacing(NamedTuple):
    """How a share is spread over the steps."""

    # Above 1, the first gaps are the shorter. Guidance bends those steps most, and gains up to 2 dB on the toy.
    power: float = 1
    # Where the gaps are long, the last steps are predicted too, which shortens every gap. That tail is at most these
    # shares of a gap and of the run. With 5 to 11 of 28 steps computed, it gains 1 to 6 dB on the toy and on a UNet.
    tail_of_gap: float = 0.4
    tail_of_run: float = 0.1

    @classmethod
    def suiting(cls, sampler: Sampler, is_guided: bool) -> Spacing:
        """The last steps of a model that predicts the noise change little."""
        power = 1.2 if is_guided else 1
        return cls(power) if sampler.is_flow or sampler.sigmas is None else cls(power, 0.47, 0.11)

    def last_step(self, count: int, total: int) -> int:
        return total - 1 - int(min(self.tail_of_gap * (total - 1) / max(count - 1, 1), self.tail_of_run * total))


EVEN = Spacing()


def computed_steps(setting: Setting, total: int, spacing: Spacing = EVEN) -> tuple[int, ...]:
    keys = keys_of(setting)
    steps, made_for = keys["steps"], keys.get("of", total)
    if isinstance(steps, float):
        count = _count(steps, total)
        return spread(count, spacing.last_step(count, total), spacing.power)
    if outside := [step for step in steps if not -made_for <= step < made_for]:
        raise DqcError(
            f"step_cache lists step {outside[0]}, but this run has {total} steps, from 0. Run the number of steps "
            "that the list was made for, or give a share such as 0.5, which fits any number."
        )
    listed = tuple(sorted({step % made_for for step in steps}))
    return listed if made_for == total else _stretched(listed, made_for, total)


def positions_of(steps: Iterable[int], total: int, timesteps: int) -> tuple[int, ...]:
    """The timesteps of those steps. A second-order sampler has two in each but the last."""
    order = -(-timesteps // total)
    return tuple(place for step in steps for place in range(step * order, min((step + 1) * order, timesteps)))


def spread(count: int, last: int, power: float) -> tuple[int, ...]:
    return _distinct((number**power * last / max(count - 1, 1) ** power for number in range(count)), last + 1)


def _count(share: float, total: int) -> int:
    return min(max(int(share * total + 0.5), 2), total)


def _stretched(listed: tuple[int, ...], made_for: int, total: int) -> tuple[int, ...]:
    """The same share of another number of steps, spaced alike."""
    along = np.linspace(0, len(listed) - 1, _count(len(listed) / made_for, total))
    return _distinct(np.interp(along, range(len(listed)), listed) * (total - 1) / max(made_for - 1, 1), total)


def _distinct(places: Iterable[float], total: int) -> tuple[int, ...]:
    """The nearest steps, moved apart where two places round to one."""
    nearest = np.rint(list(places)).astype(int)
    numbers = np.arange(len(nearest))
    skipped_before = np.maximum.accumulate(nearest - numbers).clip(0, total - len(nearest))
    return tuple((numbers + skipped_before).tolist())
