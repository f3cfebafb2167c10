"""What a recipe does to some models, as plain data: the same whether they are in files or in memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from dqc.calibration import CalibrationData, Fitted, calibrate
from dqc.checkpoint.foreign.export import Layout
from dqc.io.cache import Cache
from dqc.loading.stream import Stream
from dqc.planning import convert
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Selection, choose_speedups, chosen_layers, select
from dqc.speedups import States


@dataclass(frozen=True)
class Choices:
    """Each field is by component. With none given, nothing changes."""

    selection: Selection = field(default_factory=dict)
    speedups: dict[str, States] = field(default_factory=dict)
    # Layer -> all the layers that share its tensor scale, because an export's reader fuses them.
    scale_groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    fitted: Fitted = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe, recipes: Mapping[str, Recipe], models: Mapping[str, nn.Module]) -> Choices:
        """`recipes` comes from `recipes_by_component`. The models may be on `meta`, and are left as they are."""
        return cls(select(recipe, recipes, models), choose_speedups(recipe, models))

    def for_layout(self, layout: Layout, models: Mapping[str, nn.Module]) -> Choices:
        selection = layout.amend(self.selection, models)
        groups = {name: layout.scale_groups(models[name], decisions) for name, decisions in selection.items()}
        return replace(self, selection=selection, scale_groups=groups)

    @property
    def awaits_calibration(self) -> bool:
        return not self.fitted and any(spec.is_calibrated for _, _, spec in chosen_layers(self.selection))

    @property
    def key(self) -> Any:
        return [(component, name, spec.key) for component, name, spec in chosen_layers(self.selection)], self.speedups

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
