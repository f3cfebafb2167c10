"""Tell what a layer does in its model from the modules around it."""

from __future__ import annotations

import re
from enum import StrEnum
from itertools import islice

from torch import nn

from dqc.models import structure
from dqc.models.experts import GroupedLinear
from dqc.models.inventory import expert_stacks

# The field's names for a module that conditions on the timestep: adaptive norms (AdaLN), FiLM and their kin.
CONDITIONER = re.compile(r"(Ada|Conditional)\w*Norm|Modulation|FiLM|TimestepBlock")


class Role(StrEnum):
    """What a layer does in its model."""

    LINEAR = "linear"
    # It turns the timestep into shifts, scales and gates (AdaLN).
    MODULATION = "modulation"
    CONVOLUTION = "convolution"
    # One 3-D weight with a matrix for each expert of a mixture (MoE).
    EXPERTS = "experts"
    # It sends each token to its experts.
    ROUTER = "router"
    # A sizeable tensor of no layer that dqc can quantize, such as an embedding.
    OTHER = "other"
    # Q·K and P·V, which have no weights. The projections around them are linear layers.
    ATTENTION = "attention"


def role_of(model: nn.Module, name: str, layer: nn.Module) -> Role:
    if isinstance(layer, GroupedLinear):
        return Role.EXPERTS
    if not isinstance(layer, nn.Linear):
        return Role.CONVOLUTION
    owners = _owners(model, name.removesuffix(".base_layer"))
    if _is_router(name, layer, owners):
        return Role.ROUTER
    return Role.MODULATION if structure.is_modulation(name) or _conditions(layer, owners) else Role.LINEAR


def _owners(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules around a layer, the innermost first. A server's model is not at hand, and gives none."""
    owners = [model]
    for part in name.split(".")[:-1]:
        if not isinstance(inner := getattr(owners[0], part, None), nn.Module):
            return []
        owners.insert(0, inner)
    return owners


def _conditions(layer: nn.Linear, owners: list[nn.Module]) -> bool:
    """Whether it belongs to a conditioning module, or is built as AdaLN is: a SiLU, then one layer that widens."""
    unit = next((owner for owner in owners if not isinstance(owner, structure.LISTS)), None)
    if CONDITIONER.search(type(unit).__name__):
        return True
    first_parts = list(islice(owners[0].children(), 3)) if owners else []
    is_adaln = len(first_parts) == 2 and isinstance(first_parts[0], nn.SiLU)
    return is_adaln and layer.out_features >= 2 * layer.in_features


def _is_router(name: str, layer: nn.Linear, owners: list[nn.Module]) -> bool:
    """It sits beside the experts, or in a gate beside them, and has an output for each."""
    holders = owners[:2] if re.search(r"(gate|router)\.\w+$", name) else owners[:1]
    beside = (pair for holder in holders if not isinstance(holder, structure.LISTS) for pair in holder.named_children())
    return any(layer.out_features in _expert_counts(own, module) for own, module in beside)


def _expert_counts(name: str, module: nn.Module) -> list[int]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [len(module)] if name == "experts" else []
    stacks = (*expert_stacks(module).values(), *module.children())
    return [stack.num_experts for stack in stacks if isinstance(stack, GroupedLinear)]
