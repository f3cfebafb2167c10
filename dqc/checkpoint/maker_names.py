"""What a model's maker calls each tensor, and which of diffusers' tensors it fuses.

Single files, ComfyUI and most LoRA trainers use these names. One table for each family serves to read such files, to
write them, and to place LoRAs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from dqc.checkpoint.maker_tables import FAMILIES, Family

_FUSION_ORDER = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp", "gate_layer", "proj")


class Rows(NamedTuple):
    """Rows `start` to `stop` of the tensor that diffusers calls `name`."""

    name: str
    start: int
    stop: int


# Each of the maker's tensors, as the rows of the model's unquantized tensors that it stacks.
MakerTensors = dict[str, list[Rows]]


def family_of(model_class: type) -> Family | None:
    return FAMILIES.get(model_class.__name__)


def maker_tensors(model: nn.Module) -> MakerTensors:
    """Empty for a family that has no table. The model may be on `meta`."""
    return next(spellings(model), {})


def spellings(model: nn.Module) -> Iterator[MakerTensors]:
    """The maker's own, and then any other that files come in."""
    if family := family_of(type(model)):
        yield _tensors(model, family, family.renames)
        if family.variant:
            yield _tensors(model, family, family.renames | family.variant)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def matches(pattern: str | None, name: str) -> bool:
    return pattern is not None and re.match(pattern, name) is not None


def _tensors(model: nn.Module, family: Family, renames: Mapping[str, str]) -> MakerTensors:
    owners = [name for name, module in model.named_modules() if type(module).__name__ == family.swapped]
    swapped = tuple(f"{owner}.{layer}." for owner in owners for layer in ("linear", "proj"))
    tensors: MakerTensors = {}
    for name, tensor in model.state_dict().items():
        count = len(tensor) if tensor.ndim else 1
        spans = [(count // 2, count), (0, count // 2)] if name.startswith(swapped) else [(0, count)]
        makers_name = family.renumber(model, renamed(name, renames))
        tensors.setdefault(makers_name, []).extend(Rows(name, *span) for span in spans)
    return {name: sorted(parts, key=_place_in_fusion) for name, parts in tensors.items()}


def _place_in_fusion(part: Rows) -> int:
    return next((place for place, layer in enumerate(_FUSION_ORDER) if f".{layer}." in part.name), 0)
