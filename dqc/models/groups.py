"""Components that are only a list of models, such as several ControlNets. Each member is stored as a component."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from dqc.models.components import ALONE, models_of

# A group's class -> its members'.
MEMBER_CLASSES = {
    "MultiControlNetModel": "ControlNetModel",
    "MultiControlNetUnionModel": "ControlNetUnionModel",
    "MultiAdapter": "T2IAdapter",
}


def member_name(group: str, number: int) -> str:
    """As diffusers names their folders."""
    return f"{group}_{number}" if number else group


def member_names(group: str, exists: Callable[[str], bool]) -> list[str]:
    return [group, *itertools.takewhile(exists, (member_name(group, number) for number in itertools.count(1)))]


def stored_models_of(pipe_or_module: Any) -> dict[str, nn.Module]:
    """`models_of`, with each group's members in its place."""
    models: dict[str, nn.Module] = {}
    for name, model in models_of(pipe_or_module).items():
        is_group = name != ALONE and type(model).__name__ in MEMBER_CLASSES
        members: Any = next(model.children()) if is_group else [model]
        models |= {member_name(name, number): member for number, member in enumerate(members)}
    return models
