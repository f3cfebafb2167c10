"""Put folded layers into a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.layers.folded import BASIS, FOLDED_DTYPE, HELD_DTYPE, FoldedLinear
from dqc.rewrites.fold.guards import guard
from dqc.rewrites.fold.record import Fold

_ATTRIBUTE = "_dqc_fold"


def fold_of(model: nn.Module) -> Fold | None:
    return vars(model).get(_ATTRIBUTE)


def install_fold(model: nn.Module, fold: Fold, basis: Tensor, folded_weights: Mapping[str, Tensor]) -> None:
    model.register_buffer(BASIS, basis.view(HELD_DTYPE))
    for name in fold.layers:
        original: Any = model.get_submodule(name)
        model.set_submodule(name, FoldedLinear(original, folded_weights[name], model._buffers))
    guard(model, fold, model._buffers)
    setattr(model, _ATTRIBUTE, fold)


def install_blank_fold(model: nn.Module, fold: Fold) -> None:
    """In a model on `meta`, with the tensors still to be filled."""
    modules: dict[str, Any] = dict(model.named_modules())
    _require_fit(type(model).__name__, modules, fold)
    weights = {name: modules[name].weight for name in fold.layers}
    blanks = {name: weight.new_empty(len(weight), fold.rank, dtype=FOLDED_DTYPE) for name, weight in weights.items()}
    width = modules[fold.layers[0]].in_features
    # As a skeleton's other buffers are, it is real.
    install_fold(model, fold, torch.empty(width, fold.rank, dtype=FOLDED_DTYPE, device="cpu"), blanks)


def _require_fit(label: str, modules: Mapping[str, Any], fold: Fold) -> None:
    layers = [modules.get(name) for name in fold.layers]
    widths = {layer.in_features if type(layer) is nn.Linear else 0 for layer in layers}
    is_whole = {fold.sinusoid, fold.embedder, *fold.embedder_layers} <= modules.keys()
    if not is_whole or len(widths) > 1 or fold.rank > min(widths) or len(set(fold.layers)) < len(layers):
        raise DqcError(
            f"The folded modulation in the config.json does not fit {label}. Restore that file, or quantize the "
            "model again with this diffusers."
        )
