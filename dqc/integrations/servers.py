"""What no server can do with a recipe, since it loads each model by itself and fuses some of their layers."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from dqc.checkpoint.lazy_tensors import mapped
from dqc.checkpoint.tensor_files import ReadableTensor
from dqc.errors import DqcError
from dqc.layers.folded import BASIS, CURE, FOLDED_DTYPE, FOLDED_WEIGHT, unfold_weight
from dqc.planning.recipe import Recipe
from dqc.quant_methods import QuantSpec
from dqc.rewrites.fold.guards import guard
from dqc.rewrites.fold.record import Fold

logger = logging.getLogger(__name__)


def require_servable(recipe: Recipe) -> None:
    cure = "Run `dqc quantize` with this recipe, and serve its checkpoint."
    specs = [setting.spec for setting in (recipe, *recipe.overrides.values())]
    if any(spec.is_calibrated for spec in specs if spec):
        raise DqcError(f"A server cannot calibrate. {cure}")
    if recipe.components:
        raise DqcError(f"A server cannot apply `components`. {cure}")


def require_alike(fused_name: str, names: Sequence[str], specs: Sequence[QuantSpec | None]) -> None:
    """The parts of a fused layer may differ only in what calibration added."""
    if len({spec and spec.uncalibrated() for spec in specs}) > 1:
        parts = (f"{name} is {spec.label if spec else 'unquantized'}" for name, spec in zip(names, specs, strict=True))
        raise DqcError(
            f"{', '.join(parts)}, but the server fuses them into {fused_name}. Treat them alike; "
            "`dqc tune --fused` finds a recipe that does."
        )


def unfolded_weights(
    fold: Fold, tensors: Mapping[str, ReadableTensor], dtype: torch.dtype
) -> dict[str, ReadableTensor]:
    """A server's layers take whole weights. These hold only on the basis, so its model needs `guard_fold`."""
    basis = tensors[BASIS].whole().view(FOLDED_DTYPE)

    def unfold(rows: Tensor) -> Tensor:
        return unfold_weight(rows.view(FOLDED_DTYPE), basis, dtype)

    folded = {f"{name}.weight": tensors[f"{name}.{FOLDED_WEIGHT}"] for name in fold.layers}
    return {name: mapped(stored, unfold, dtype, (stored.shape[0], len(basis))) for name, stored in folded.items()}


def guard_fold(model: nn.Module, fold: Fold, tensors: Mapping[str, ReadableTensor], server: str) -> None:
    if missing := sorted({fold.sinusoid, fold.embedder} - dict(model.named_modules()).keys()):
        raise DqcError(f"{server}'s model has no {missing[0]}, which a folded checkpoint needs. {CURE}")
    guard(model, fold, {BASIS: tensors[BASIS].whole()})
    logger.warning("%s unfolds %d modulation layers, so they save no memory here. %s", server, len(fold.layers), CURE)
