"""The way from a timestep to a layer's input: a sinusoid, then linear layers and activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.rewrites.fold.values import Tracked

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"silu": F.silu, "mish": F.mish, "relu": F.relu, "gelu": F.gelu}
LAST_TIMESTEP = 1000
# A share of the range, by which rounding may carry a timestep past its end.
OVERSHOOT = 2.0**-8


@dataclass(frozen=True)
class Curve(Tracked):
    """A tensor, each of whose rows is this function of some timestep."""

    sinusoid: str
    # As the sinusoid takes it. The first is 0.
    last_timestep: float
    width: int
    # Linear layers by name, and activations, up to the embedder's output.
    steps: tuple[str | Activation, ...] = ()
    # The innermost module that returns the result of `steps`.
    embedder: str | None = None
    # Those that follow.
    activations: tuple[Activation, ...] = ()

    @property
    def all_steps(self) -> tuple[str | Activation, ...]:
        return self.steps + self.activations

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(step for step in self.steps if isinstance(step, str))

    def through_layer(self, name: str, width: int) -> Curve:
        return Curve(self.sinusoid, self.last_timestep, width, (*self.all_steps, name))

    def through_activation(self, activation: Activation) -> Curve:
        return replace(self, activations=(*self.activations, activation))

    def leaving(self, module: str) -> Curve:
        if self.embedder is None and self.steps:
            return replace(self, steps=self.all_steps, embedder=module, activations=())
        return self

    def comes_from(self, other: Curve) -> bool:
        return self.sinusoid == other.sinusoid and self.all_steps[: len(other.all_steps)] == other.all_steps


def measure_sinusoid(module: nn.Module) -> tuple[int, float] | None:
    """The width and the highest frequency of a module that turns timesteps into sines and cosines, and has no state."""
    if any(True for _ in (*module.parameters(), *module.buffers())):
        return None
    instant = 2.0**-20
    try:
        waves = module(torch.tensor([0, instant, 0.5], device="cpu"))
    except Exception:  # It was made for other inputs, and may raise anything.
        return None
    if not isinstance(waves, Tensor) or waves.ndim != 2 or len(waves) != 3 or not waves.is_floating_point():
        return None
    pairs = torch.full((3,), float(waves.shape[1] // 2), device="cpu")
    if not torch.allclose(waves.float().square().sum(1), pairs, rtol=1e-3):  # sin² + cos² = 1
        return None
    slope = float((waves[1] - waves[0]).abs().max()) / instant
    return waves.shape[1], float(f"{slope:.3g}")
