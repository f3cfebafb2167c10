"""What dqc asks of a speed-up: a technique that makes a model faster and changes none of its weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from dqc.models.patterns import Patterns
from dqc.plan import LayerPlan

# The error of a setting on so many samples, in no fixed unit. It is infinite once `tune` will pay for no more.
Trial = Callable[[Any, int], float]


class Speedup(ABC):
    """A *setting* is what a recipe says. A *state* is what that comes to for one model, and is saved with the model.

    Both must fit JSON, and None means off.
    """

    # Its name in recipes, plans and checkpoints.
    key: ClassVar[str]
    # What that field of a recipe reads as when it is off.
    off: ClassVar[Any] = None
    # Whether its settings differ in how many steps they compute. `tune` bisects over those, and times any others.
    # Such a one needs only a model's `forward` and the step, so any host that follows its loop can run it.
    skips_steps: ClassVar[bool] = False

    @abstractmethod
    def parse(self, given: Any) -> Any:
        """The setting, from what a user typed or from a setting. It refuses anything else, and takes "none"."""

    @abstractmethod
    def apply(self, model: nn.Module, state: Any) -> None:
        """Make this the model's state, in place of the one that it has."""

    @abstractmethod
    def state_of(self, model: nn.Module) -> Any: ...

    @abstractmethod
    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> Sequence[Any]:
        """The settings for `tune` to try with such a sampling. It refuses one that it cannot serve."""

    def state_for(self, setting: Any, component: str, model: nn.Module, ignore: Patterns) -> Any:
        """It refuses a model that it cannot serve, and changes nothing."""
        return setting

    def parse_state(self, stored: Any) -> Any:
        return self.parse(stored)

    def check_scheduler(self, scheduler: Any, arguments: Mapping[str, Any]) -> None:
        """It refuses one that it cannot serve with these arguments of its `step`."""
        return

    def computed_steps(self, setting: Any, total: int) -> int:
        return total

    def search(self, even: Any, count: int, denoisers: Iterable[nn.Module], trial: Trial) -> Sequence[Any]:
        """For one that skips steps: settings that beat `even` of its `trials`, from `count` computed steps down."""
        return ()

    def layers(self, model: nn.Module) -> Collection[str]:
        """Those that `ignore` can take out."""
        return ()

    def rows(self, component: str, model: nn.Module, device: torch.device) -> Iterable[LayerPlan]:
        """For the plan of a model that has it."""
        return ()

    def note(self, component: str, state: Any, device: torch.device) -> str | None:
        """For the same plan."""
        return f"{component or 'The model'} runs with {self.title}: {state}."

    def label(self, setting: Any) -> str:
        """In a candidate's name."""
        return self.title

    @property
    def title(self) -> str:
        return self.key.replace("_", " ")
