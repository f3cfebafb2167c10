"""What a deterministic sampler does with a denoiser's outputs.

Euler, DDIM, LMS, DPM++ and UniPC are all linear: each latent is the first noise, scaled, plus a weighted sum of the
outputs so far. So one run on unit vectors gives every weight, and nothing here knows any sampler's formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# So small that no sampler clips it.
PROBE_SIZE = 2.0**-30
# Is given the first latent, and an output for each timestep. Returns the latent after each.
Loop = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class Sampler:
    """One loop's, for one of the denoiser's outputs. Equal loops should share one, since plans are cached by it."""

    # Of each timestep, in any unit.
    times: np.ndarray
    # [timesteps + 1, timesteps]: how much of each output is in the latent before each timestep, and in the last.
    weights: np.ndarray
    # The noise level of each timestep, if the output is a velocity or the noise: latent = x0 + sigma * output.
    sigmas: np.ndarray | None = None
    # Whether those are a flow's, from 1 down. Otherwise they are the noise's size beside that of x0.
    is_flow: bool = False

    @classmethod
    def unknown(cls, total: int) -> Sampler:
        return cls(np.arange(total, dtype=float), np.zeros((total + 1, total)))

    @classmethod
    def euler(cls, levels: Sequence[float]) -> Sampler:
        """Each step adds the output times the change in level. There is one more level than there are steps."""
        times, changes = np.array(levels[:-1], dtype=float), np.diff(levels)
        are_sigmas = bool((changes < 0).all() and levels[-1] >= 0)
        return cls(times, euler_weights(changes), times if are_sigmas else None, is_flow=are_sigmas and levels[0] <= 1)

    @classmethod
    def probed(cls, times: Sequence[float], loop: Loop, is_flow: bool, predicts_noise: bool) -> Sampler:
        """`loop` must run to the end of the noise. The outputs are a flow's velocity, the noise, or neither."""
        first, *outputs = PROBE_SIZE * torch.eye(len(times) + 1, dtype=torch.float64, device="cpu")[:, None, None, None]
        latents = torch.stack([first, *(latent.double() for latent in loop(first, outputs))]).flatten(1).numpy()
        scales, weights = latents[:, :1] / PROBE_SIZE, latents[:, 1:] / PROBE_SIZE
        if not np.isfinite(latents).all():
            raise FloatingPointError("its weights are not finite")
        is_flow = is_flow and np.allclose(scales, 1, atol=1e-3)
        if not is_flow and not predicts_noise:
            return cls(np.array(times), weights)
        # At the last latent's scale, and with the sign that makes the output point towards the noise.
        weights *= scales[-1] / scales * -np.sign(weights[-1].sum())
        # A constant output moves the latent by the change in sigma.
        sigmas = weights[:-1].sum(1) - weights[-1].sum()
        return cls(np.array(times), weights, sigmas.clip(1e-6 * sigmas[0]), is_flow)

    def first(self, count: int) -> Sampler:
        """The same, stopped after so many timesteps."""
        sigmas = None if self.sigmas is None else self.sigmas[:count]
        return Sampler(self.times[:count], self.weights[: count + 1, :count], sigmas, self.is_flow)


def euler_weights(changes: np.ndarray) -> np.ndarray:
    return np.tri(len(changes) + 1, len(changes), -1) * changes
