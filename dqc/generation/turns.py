"""Model offloading for a pipeline that declares no order for its components: each clears the card as it comes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.hooks import CpuOffload, add_hook_to_module
from accelerate.utils import send_to_device
from torch import nn

from dqc.models.components import Kind, kind_of

HasRoom = Callable[[nn.Module, torch.device], bool]


def take_turns(models: Mapping[str, nn.Module], device: torch.device, has_room: HasRoom) -> None:
    """A helper such as a ControlNet runs between a denoiser's steps, so it joins the others if it `has_room`."""
    for name, model in models.items():
        others = [other for other in models.values() if other is not model]
        add_hook_to_module(model, _Turn(device, others, has_room if kind_of(name, model) is Kind.OTHER else None))


class _Turn(CpuOffload):
    """By its base class, diffusers knows that the pipeline is offloaded, and where it computes."""

    def __init__(self, device: torch.device, others: list[nn.Module], has_room: HasRoom | None) -> None:
        super().__init__(device)
        self.others, self.has_room = others, has_room

    @torch.compiler.disable
    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        device = self.execution_device
        if _is_at_home(module):
            if not (self.has_room and self.has_room(module, device)):
                for other in self.others:
                    other.to("cpu")
            module.to(device)
        return send_to_device(args, device), send_to_device(kwargs, device)


def _is_at_home(model: nn.Module) -> bool:
    """Any weight, since running out of memory may have cut a move short."""
    return any(parameter.device.type == "cpu" for parameter in model.parameters())
