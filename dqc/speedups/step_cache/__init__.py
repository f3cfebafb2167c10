"""`step_cache`: compute the denoiser on some steps, and predict its output on the others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError
from dqc.models.components import is_denoiser
from dqc.models.patterns import Patterns
from dqc.models.pipeline_hooks import stochastic_sampler
from dqc.speedups.base import Speedup
from dqc.speedups.step_cache import forward
from dqc.speedups.step_cache.schedule import StepSchedule, computed_steps, parse_schedule


class StepCache(Speedup):
    """The setting and the state are both a schedule."""

    key, skips_steps = "step_cache", True

    def parse(self, given: Any) -> StepSchedule | None:
        return parse_schedule(given)

    def state_for(self, setting: StepSchedule, component: str, model: nn.Module, ignore: Patterns) -> StepSchedule:
        if not is_denoiser(component, model):
            raise DqcError(f"step_cache is for denoisers, and {component} has no steps. Remove it there.")
        forward.refuse_other_cache(model)
        return setting

    def apply(self, model: nn.Module, state: StepSchedule | None) -> None:
        forward.set_schedule(model, state)

    def state_of(self, model: nn.Module) -> StepSchedule | None:
        return forward.schedule_of(model)

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> list[float]:
        """Shares, with just enough digits to compute each number of steps."""
        forward.refuse_fresh_noise(scheduler and stochastic_sampler(scheduler, arguments))
        return [round(count / steps, max(len(str(steps)), 2)) for count in range(2, steps)]

    def computed_steps(self, setting: StepSchedule, total: int) -> int:
        return len(computed_steps(setting, total)) if isinstance(setting, float) else len(setting)

    def note(self, component: str, state: StepSchedule, device: torch.device) -> str:
        steps = f"{state:.0%} of the steps" if isinstance(state, float) else f"{len(state)} listed steps"
        return f"{component or 'The model'} computes {steps}; the step cache predicts the others."
