"""`fuse_convolutions`: the exact rewrites of an autoencoder, as a key of recipes, plans and checkpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dqc.errors import DqcError
from dqc.models.components import is_autoencoder
from dqc.models.patterns import Patterns
from dqc.rewrites.fused_convolutions import can_fuse, fuse_convolutions, is_fused, unfuse_convolutions
from dqc.speedups.base import Speedup

WORDS = {"true": True, "false": None, "none": None}


class FusedConvolutions(Speedup):
    key = "fuse_convolutions"
    off = False

    def parse(self, given: Any) -> bool | None:
        if (word := str(given).strip().lower()) not in WORDS:
            raise DqcError(f"{self.key} cannot be {given!r:.80}. Write true or false.")
        return WORDS[word]

    def state_for(self, setting: Any, component: str, model: nn.Module, ignore: Patterns) -> bool:
        if not is_autoencoder(component, model):
            raise DqcError(
                f"{self.key} is for autoencoders, and {component or type(model).__name__} is none. "
                f"Write `components: {{vae: {{method: none, {self.key}: true}}}}`."
            )
        if not can_fuse(model):
            raise DqcError(f"{type(model).__name__} has no block that {self.key} knows. Remove that key.")
        return True

    def apply(self, model: nn.Module, state: Any) -> None:
        (fuse_convolutions if state else unfuse_convolutions)(model)

    def state_of(self, model: nn.Module) -> bool | None:
        return is_fused(model) or None

    def trials(self, steps: int, scheduler: Any, arguments: Mapping[str, Any]) -> Sequence[Any]:
        return ()  # Those are for denoisers.

    def note(self, component: str, state: Any, device: torch.device) -> None:
        return None

    @property
    def title(self) -> str:
        return "fused convolutions"
