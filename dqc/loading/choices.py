"""What a recipe does to some models, as plain data: the same whether they are in files or in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from dqc.calibration import CalibrationData, Fitted, calibrate
from dqc.checkpoint.foreign.export import Layout
from dqc.generation.schedulers import Scheduler
from dqc.io.cache import Cache
from dqc.loading.folding import Folding
from dqc.loading.stream import Stream
from dqc.planning import convert
from dqc.planning.folding import draft_folds, with_folds
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Selection, choose_speedups, chosen_layers, select
from dqc.rewrites.fold.fitting import Draft
from dqc.speedups import States


@dataclass(frozen=True)
class Choices:
    """Each field is by component. With none given, nothing changes."""

    selection: Selection = field(default_factory=dict)
    speedups: dict[str, States] = field(default_factory=dict)
    # Layer -> all the layers that share its tensor scale, because an export's reader fuses them.
    scale_groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    fitted: Fitted = field(default_factory=dict)
    # The folds that wait for the time embedder's weights, and those that are settled.
    drafts: dict[str, Draft] = field(default_factory=dict)
    foldings: dict[str, Folding] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        recipes: Mapping[str, Recipe],
        models: Mapping[str, nn.Module],
        scheduler: Callable[[], Scheduler | None] = lambda: None,
    ) -> Choices:
        """`recipes` comes from `recipes_by_component`. The models may be on `meta`, and are left as they are."""
        selection = select(recipe, recipes, models)
        return cls(selection, choose_speedups(recipe, models), drafts=draft_folds(recipe, selection, models, scheduler))

    def for_layout(self, layout: Layout, models: Mapping[str, nn.Module]) -> Choices:
        """No other tool's layout has a place for a fold."""
        selection = layout.amend(self.selection, models)
        groups = {name: layout.scale_groups(models[name], decisions) for name, decisions in selection.items()}
        return replace(self, selection=selection, scale_groups=groups, drafts={})

    def folded(self, stream_of: Callable[[str], Stream], device_of: Callable[[str], torch.device]) -> Choices:
        """With the drafts fitted. Both functions take a component."""
        drafts = self.drafts.items()
        return self.with_foldings({name: Folding.fitted(stream_of(name), d, device_of(name)) for name, d in drafts})

    def with_foldings(self, foldings: Mapping[str, Folding | None]) -> Choices:
        """In place of the drafts."""
        settled = {component: folding for component, folding in foldings.items() if folding}
        selection = with_folds(self.selection, {component: folding.fold for component, folding in settled.items()})
        return replace(self, selection=selection, drafts={}, foldings=self.foldings | settled)

    @property
    def bounded(self) -> Choices:
        """For a plan from headers: the drafts at their highest rank."""
        bounds = {component: draft.bound() for component, draft in self.drafts.items()}
        return self.with_foldings({component: Folding(fold) for component, fold in bounds.items() if fold})

    @property
    def awaits_calibration(self) -> bool:
        return not self.fitted and any(spec.is_calibrated for _, _, spec in chosen_layers(self.selection))

    @property
    def key(self) -> Any:
        specs = [(component, name, spec.key) for component, name, spec in chosen_layers(self.selection)]
        drafts = [(component, list(draft.specs), draft.curve.last_timestep) for component, draft in self.drafts.items()]
        bases = [(component, folding.fold.layers, folding.basis) for component, folding in self.foldings.items()]
        return specs, self.speedups, *drafts, *bases

    def calibrated(
        self, data: Callable[[], CalibrationData], cache: Cache, key: Any, all_static: bool = False
    ) -> Choices:
        """The arguments are `calibrate`'s. A layer keeps only the techniques that help it."""
        fitted = calibrate(self.selection, data, cache, key, all_static)
        selection = {
            component: decisions | {name: layer.decision for name, layer in fitted.get(component, {}).items()}
            for component, decisions in self.selection.items()
        }
        return replace(self, selection=selection, fitted=fitted)

    def applied_to(self, component: str, stream: Stream, device: str = "meta") -> Stream:
        """With the chosen layers built on `device`, but neither filled nor placed in the model."""
        decisions = self.selection.get(component, {})
        layers = {
            name: convert.build(stream.model, name, decision.spec, device)
            for name, decision in decisions.items()
            if decision.spec
        }
        fitted, groups = self.fitted.get(component, {}), self.scale_groups.get(component, {})
        return replace(stream, to_quantize=layers, fitted=fitted, scale_groups=groups)
