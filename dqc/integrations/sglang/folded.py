"""Folded modulation in SGLang's model, which stays folded there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.layers.folded import BASIS, CURE, FOLDED_WEIGHT, HELD_DTYPE, FoldedLinear, folded_output
from dqc.rewrites.fold.guards import guard
from dqc.rewrites.fold.record import Fold


class FoldError(DqcError):
    """SGLang's model has no place for a fold. It is raised before a weight is loaded."""

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__(f"SGLang's {type(model).__name__} lacks {name} as a folded checkpoint needs it. {CURE}")


class FoldedMethod(LinearMethodBase):
    create_weights = UnquantizedLinearMethod.create_weights

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return folded_output(x, layer.dqc.basis, layer.dqc.fields[FOLDED_WEIGHT], bias)


def install_fold(model: Any, fold: Fold, targets: Mapping[str, str], home: torch.device) -> None:
    """`targets` has SGLang's name for each layer that it loads by itself. The tensors are still to be filled."""
    modules = dict(model.named_modules())
    for name in (fold.sinusoid, fold.embedder):
        if name not in modules:
            raise FoldError(model, name)
    for name in fold.layers:
        host_layer: Any = modules.get(targets.get(name))
        if type(host_layer) is not nn.Linear and not _has_whole_rows(host_layer):
            raise FoldError(model, name)
        rows, width = host_layer.weight.shape
        blank = torch.empty(rows, fold.rank, dtype=HELD_DTYPE, device=home)
        if isinstance(host_layer, nn.Linear):
            model.set_submodule(targets[name], FoldedLinear(host_layer, blank, model._buffers))
            continue
        host_layer.dqc = FoldedLinear(nn.Linear(width, rows, bias=False, device="meta"), blank, model._buffers)
        host_layer.dqc.is_inner, host_layer.quant_method = True, FoldedMethod()
        host_layer.weight = nn.Parameter(host_layer.weight.new_empty(0, device=home), requires_grad=False)
    # SGLang's loader would make a parameter of a buffer that it is given.
    model.register_buffer(BASIS, torch.empty(width, fold.rank, dtype=HELD_DTYPE, device=home), persistent=False)
    guard(model, fold, model._buffers)


def fill_fold(model: Any, basis: Tensor, weights: Iterator[tuple[str, Tensor]]) -> None:
    """`weights` are whole, and come under SGLang's names for their layers."""
    model.get_buffer(BASIS).copy_(basis.view(HELD_DTYPE))
    for target, weight in weights:
        host_layer = model.get_submodule(target)
        share = getattr(host_layer, "dqc", host_layer).fields[FOLDED_WEIGHT]
        rank = host_layer.tp_rank if len(share) < len(weight) else 0
        share.copy_(weight.split(len(share))[rank])


def _has_whole_rows(layer: Any) -> bool:
    """One weight, which is at most split by rows."""
    is_single = isinstance(layer, LinearBase) and len(getattr(layer, "output_partition_sizes", [0])) == 1
    return is_single and layer.weight.shape[1] == layer.input_size
