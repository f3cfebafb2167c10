"""Everything in a model that holds weights: layers, grouped experts, and other sizeable tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from dqc.models.components import qualified
from dqc.models.experts import GroupedLinear
from dqc.models.structure import WEIGHTED

# A tensor that belongs to no layer gets a row in the plan if it has this many values, or this share of the bytes.
SIZEABLE_VALUES, SIZEABLE_SHARE = 1_000_000, 0.01


def weight_bytes(model: nn.Module) -> int:
    """The bytes of every stored tensor, tied ones once. It works on `meta`, and on offloaded models."""
    return sum({id(tensor): tensor.nbytes for tensor in model.state_dict(keep_vars=True).values()}.values())


def weighted_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Grouped experts, which the model holds as bare parameters, are among them, under those parameters' names."""
    for name, module in model.named_modules():
        if isinstance(module, WEIGHTED):
            yield name, module
        else:
            yield from ((qualified(name, own), layer) for own, layer in expert_stacks(module).items())


def layer_at(model: nn.Module, name: str) -> Any:
    """`get_submodule` for the names of `weighted_layers`."""
    parent, _, own = name.rpartition(".")
    return expert_stacks(model.get_submodule(parent)).get(own) or model.get_submodule(name)


def expert_stacks(owner: nn.Module) -> dict[str, GroupedLinear]:
    """The module's own parameters that hold a matrix for each expert."""
    is_named_so, count = "Expert" in type(owner).__name__, vars(owner).get("num_experts")
    if isinstance(owner, WEIGHTED) or not (is_named_so or count):
        return {}
    return {
        name: GroupedLinear(weight, _is_transposed(owner))
        for name, weight in owner.named_parameters(recurse=False)
        if weight.ndim == 3 and min(weight.shape[1:]) > 1 and (is_named_so or len(weight) == count)
    }


@contextmanager
def experts_as_modules(model: nn.Module) -> Iterator[None]:
    """Meanwhile, unquantized experts are modules too, so that hooks can see their inputs."""
    stacks = {owner: own for owner in model.modules() if (own := expert_stacks(owner))}
    for owner, own in stacks.items():
        for name, layer in own.items():
            delattr(owner, name)
            owner.add_module(name, layer)
    try:
        yield
    finally:
        for owner, own in stacks.items():
            for name, layer in own.items():
                setattr(owner, name, layer.weight)


def other_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Sizeable tensors outside `weighted_layers`, such as embeddings. A module's `weight` goes by the module's name."""
    seen = {id(tensor) for _, layer in weighted_layers(model) for tensor in layer.parameters()}
    least, found = SIZEABLE_SHARE * weight_bytes(model), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen and tensor.ndim > 1 and (tensor.numel() >= SIZEABLE_VALUES or tensor.nbytes >= least):
            found[name.removesuffix(".weight")] = tensor
            seen.add(id(tensor))
    return found


def _is_transposed(owner: Any) -> bool:
    """Whether its matrices are [in, out]. A wrong answer costs speed, with a warning, but never the result."""
    if isinstance(declared := getattr(owner, "is_transposed", None), bool):
        return declared
    # The gate and up projections together are twice as wide as the down projection's input.
    up, down = (list(getattr(getattr(owner, name, None), "shape", ())) for name in ("gate_up_proj", "down_proj"))
    return len(up) == len(down) == 3 and (up[1], up[2]) == (down[2], 2 * down[1])
