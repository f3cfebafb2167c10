"""`step_cache`: compute the denoiser on some steps, and predict its output on the others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError
from dqc.models.components import is_denoiser
from dqc.models.patterns import Patterns
from dqc.models.scheduler_probe import stochastic_sampler
from dqc.speedups.base import Speedup, Trial
from dqc.speedups.step_cache import forward
from dqc.speedups.step_cache.schedule import computed_steps
from dqc.speedups.step_cache.search import search
from dqc.speedups.step_cache.setting import Setting, keys_of, parse_setting


class StepCache(Speedup):
    """The state is the setting."""

    key, skips_steps = "step_cache", True

    def parse(self, given: Any) -> Setting | None:
        return parse_setting(given)

    def state_for(self, setting: Setting, component: str, model: nn.Module, ignore: Patterns) -> Setting:
        if not is_denoiser(component, model):
            raise DqcError(f"step_cache is for denoisers, and {component} has no steps. Remove it there.")
        forward.refuse_other_cache(model)
        return setting

    def apply(self, model: nn.Module, state: Setting | None) -> None:
        forward.set_setting(model, state)

    def state_of(self, model: nn.Module) -> Setting | None:
        return forward.setting_of(model)

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> list[float]:
        """Shares, with just enough digits to compute each number of steps."""
        self.check_scheduler(scheduler, arguments)
        return [round(count / steps, max(len(str(steps)), 2)) for count in range(2, steps)]

    def check_scheduler(self, scheduler: Any, arguments: Mapping[str, Any]) -> None:
        forward.refuse_fresh_noise(scheduler and stochastic_sampler(scheduler, arguments))

    def computed_steps(self, setting: Setting, total: int) -> int:
        """A list is counted even if it does not fit `total`, which may be a guess."""
        keys = keys_of(setting)
        is_plain_list = isinstance(keys["steps"], tuple) and "of" not in keys
        return len(keys["steps"] if is_plain_list else computed_steps(setting, total))

    def search(self, even: Setting, count: int, denoisers: Iterable[nn.Module], trial: Trial) -> list[Setting]:
        return search(even, count, denoisers, trial)

    def note(self, component: str, state: Setting, device: torch.device) -> str:
        steps = keys_of(state)["steps"]
        computed = f"{steps:.0%} of the steps" if isinstance(steps, float) else f"{len(steps)} listed steps"
        return f"{component or 'The model'} computes {computed}; the step cache predicts the others."
