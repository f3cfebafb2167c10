"""Which layers are folded rather than quantized."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dqc.models.components import is_denoiser
from dqc.models.patterns import Patterns
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec
from dqc.rewrites.fold.curve import LAST_TIMESTEP, OVERSHOOT, Curve
from dqc.rewrites.fold.fitting import RANK_STEP, Draft
from dqc.rewrites.fold.installing import fold_of
from dqc.rewrites.fold.record import Fold
from dqc.rewrites.fold.time_flow import time_only_layers


def draft_folds(
    recipe: Recipe, selection: Selection, models: Mapping[str, nn.Module], scheduler: Callable[[], Any]
) -> dict[str, Draft]:
    """By component. `scheduler` gives the class and config of the pipeline's, or None."""
    drafts = {}
    for component, decisions in selection.items():
        model, part = models[component], recipe.components.get(component, recipe)
        is_asked_for = recipe.folds(component) and part.method != "none"
        if is_asked_for and is_denoiser(component, model) and not fold_of(model):
            overrides = Patterns(part.overrides)
            overridden = {name for name in decisions if overrides.matching(component, name)}
            if draft := _draft(model, decisions, overridden):
                drafts[component] = draft
    return drafts if drafts and _keeps_to_the_range(scheduler()) else {}


def with_folds(selection: Selection, folds: Mapping[str, Fold]) -> Selection:
    folded = {
        component: {name: replace(selection[component][name], spec=None, why=fold.summary) for name in fold.layers}
        for component, fold in folds.items()
    }
    return {component: decisions | folded.get(component, {}) for component, decisions in selection.items()}


def _draft(model: nn.Module, decisions: Mapping[str, Decision], overridden: set[str]) -> Draft | None:
    """A fold is not exact, so it takes only layers that would be quantized. One that is overridden gets its method."""
    groups: defaultdict[tuple[Curve, torch.dtype], dict[str, QuantSpec]] = defaultdict(dict)
    for name, curve in time_only_layers(model).items():
        spec = decisions[name].spec
        # Quantizing the embedder would take its outputs off the curve.
        if spec and name not in overridden and not any(decisions[layer].spec for layer in curve.layers):
            groups[curve, model.get_parameter(f"{name}.weight").dtype][name] = spec
    drafts = [Draft.of(model, curve, specs) for (curve, _), specs in groups.items()]
    promising = [draft for draft in drafts if draft.saving(RANK_STEP, draft.specs) > 0]
    return max(promising, key=lambda draft: sum(size for _, size in draft.sizes.values()), default=None)


def _keeps_to_the_range(described: tuple[Any, dict[str, Any]] | None) -> bool:
    """EDM's and consistency models' timesteps are logarithms, and some models were trained on 4,000 steps."""
    if described is None:
        return True
    kind, config = described
    try:
        scheduler = kind.from_config(config)
    except Exception:  # Each class checks its settings in its own way, and loading the pipeline will say how.
        return False
    known = getattr(scheduler, "timesteps", None)
    timesteps = [] if known is None else torch.as_tensor(known).flatten().tolist()
    timesteps.append(scheduler.config.get("num_train_timesteps") or 0)
    return min(timesteps) >= 0 and max(timesteps) <= LAST_TIMESTEP * (1 + OVERSHOOT)
