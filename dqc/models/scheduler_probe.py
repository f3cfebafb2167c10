"""The `Sampler` of a scheduler in diffusers' style, found by running a fresh copy of it."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqc.io.keys import key_of
from dqc.models.sampler import Sampler

# Schedulers that draw new noise on every step, by their class names.
STOCHASTIC = re.compile(r"Ancestral|SDE|Sde|DDPM|LCM|TCD|SCM|SASolver|Stochastic|Consistency|UnCLIP|RePaint|XDPM")
# What `set_timesteps` leaves behind, beside arrays of one axis.
PLANNED = ("num_inference_steps", "order_list")


def stochastic_sampler(scheduler: Any, arguments: Mapping[str, Any]) -> str | None:
    """The scheduler's name, if it draws new noise on every step of a call with these arguments."""
    config, name = _config_of(scheduler), type(scheduler).__name__
    is_sde = str(config.get("algorithm_type")).startswith("sde") or config.get("stochastic_sampling")
    has_eta = arguments.get("eta") and "eta" in inspect.signature(scheduler.step).parameters
    return name if STOCHASTIC.search(name) or is_sde or has_eta else None


def sampler_of(scheduler: Any, places: range) -> Sampler:
    """For those of its timesteps. It may be in the middle of them, and is left as it is."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    config = {key: value for key, value in _config_of(scheduler).items() if key in parameters}
    plan = {name: value for name, value in vars(scheduler).items() if name in PLANNED or _is_row(value)}
    plan = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in plan.items()}
    plan["timesteps"] = torch.as_tensor(scheduler.timesteps).cpu()
    return _probed(_Snapshot(type(scheduler), places, key_of(config, plan), config, plan))


def _config_of(scheduler: Any) -> Mapping[str, Any]:
    """One of vLLM-Omni's keeps a plain namespace there."""
    config = getattr(scheduler, "config", {})
    return config if isinstance(config, Mapping) else vars(config)


def _is_row(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 1


@dataclass(frozen=True)
class _Snapshot:
    """A scheduler without the latents and the counters of the loop that it is in."""

    kind: type
    places: range
    key: str
    config: dict[str, Any] = field(compare=False)
    plan: dict[str, Any] = field(compare=False)

    def loop(self, latent: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
        scheduler, latents = self.kind(**self.config), [latent]
        vars(scheduler).update(self.plan, is_scale_input_called=True)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(self.places.start)
        for timestep, output in zip(self.plan["timesteps"][self.places.start :], outputs, strict=True):
            latents.append(scheduler.step(output, timestep, latents[-1])[0])
        return latents[1:]


@functools.lru_cache(maxsize=16)
def _probed(snapshot: _Snapshot) -> Sampler:
    times = snapshot.plan["timesteps"][snapshot.places.start :].double().tolist()
    prediction = snapshot.config.get("prediction_type", "flow_prediction")
    # EDM's schedulers say epsilon, but mix the latent into it.
    predicts_noise = prediction == "epsilon" and "sigma_data" not in snapshot.config
    try:
        with torch.device("cpu"):
            sampler = Sampler.probed(times, snapshot.loop, prediction == "flow_prediction", predicts_noise)
    except Exception:  # Its `step` needs more than these arguments. Every sampler follows Euler to first order.
        last_change = times[-1] - times[-2] if len(times) > 1 else 0
        sampler = replace(Sampler.euler([*times, times[-1] + last_change]), sigmas=None, is_flow=False)
    return sampler.first(len(snapshot.places))
