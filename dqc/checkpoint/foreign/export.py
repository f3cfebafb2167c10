"""What it takes to write another tool's layout, and how a plan is fitted to what that layout can hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

from torch import nn

from dqc.checkpoint.foreign.export_kinds import Inputs, LayerKind
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.planning import structure
from dqc.planning.inventory import layer_at
from dqc.planning.plan import Role
from dqc.planning.recipe import Recipe, Setting
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec, spec_for

Specs = Mapping[str, QuantSpec | None]


class Layout(ABC):
    name: ClassVar[str]
    # The kinds of layer that it can hold.
    kinds: ClassVar[tuple[LayerKind, ...]]

    def __init__(self, recipe: Recipe) -> None:
        recipes = (recipe, *recipe.components.values())
        settings: list[Setting] = [*recipes, *(own for one in recipes for own in one.overrides.values())]
        self._asks_for_rotation = any(setting.rotation for setting in settings)
        self._asks_for_granularity = any("granularity" in setting.model_fields_set for setting in settings)
        for one in recipes:
            if one.attention != "none":
                self._refuse(f"attention: {one.attention}, which only dqc runs")
            if one.step_cache is not None:
                self._refuse("step_cache, which only dqc runs")

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        """Switch off the defaults that the layout cannot hold, and refuse what was asked for and does not fit."""
        result = {}
        for component, decisions in selection.items():
            if not structure.is_denoiser(component):
                self._refuse(f"a quantized {component}, since its readers quantize only the denoiser")
            model = models[component]
            result[component] = {name: self._amended(model, name, own) for name, own in decisions.items()}
            specs = {name: own.spec for name, own in result[component].items()}
            if not any(specs.values()):
                self._refuse("any of the layers that the recipe chose")
            for name, spec in specs.items():
                if spec and (kind := LayerKind.of(spec)) not in self.kinds:
                    self._refuse(f"{kind}, as {name} would be. It holds: {', '.join(map(str, self.kinds))}")
            self._require_fit(model, specs)
        return result

    @abstractmethod
    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        """Refuse what the reader cannot take, although the layout holds each layer's kind."""

    def _why_unquantized(self, model: nn.Module, name: str, decision: Decision) -> str | None:
        if not isinstance(layer_at(model, name), nn.Linear):
            return f"{self.name} holds no {'convolutions' if decision.role is Role.CONVOLUTION else 'grouped experts'}"
        return None

    def _amended(self, model: nn.Module, name: str, decision: Decision) -> Decision:
        spec, why = decision.spec, decision.why
        if spec is None:
            return decision
        if reason := self._why_unquantized(model, name, decision):
            return replace(decision, spec=None, why=reason)
        if self._holds_only_as(spec, rotated=False) and not self._asks_for_rotation:
            spec, why = spec.rotated(0), f"{why}; no Hadamard rotation, which {self.name} cannot hold"
        if spec.method == "fp8" and self._holds_only_as(spec, granularity="tensor") and not self._asks_for_granularity:
            per_tensor = spec_for("fp8", granularity="tensor", rotation=spec.weights.rotation)
            spec, why = replace(spec, weights=per_tensor.weights), f"{why}; one scale a tensor, as {self.name} needs"
        if spec.method == "nvfp4" and spec.activations and self._holds_only_as(spec, inputs=Inputs.STATIC):
            spec, why = replace(spec, static_activations=True), f"{why}; static activations, as {self.name} needs"
        return replace(decision, spec=spec, why=why)

    def _holds_only_as(self, spec: QuantSpec, **changed: Any) -> bool:
        kind = LayerKind.of(spec)
        return kind not in self.kinds and replace(kind, **changed) in self.kinds

    def _require_alike(self, fusions: Iterable[list[str]], specs: Specs) -> None:
        for first, *others in fusions:
            for other in others:
                if len({(spec := specs.get(name)) and LayerKind.of(spec) for name in (first, other)}) > 1:
                    self._refuse(f"{first} and {other} treated differently, because its reader fuses them")

    def _refuse(self, what: str) -> NoReturn:
        raise DqcError(f"The format {self.name} cannot hold {what}. Change the recipe, or write --format dqc.")


class FolderLayout(Layout):
    """diffusers' folders and names, with another tool's `quantization_config` and scales."""

    @abstractmethod
    def config(self, model: nn.Module) -> dict[str, Any]:
        """The quantization_config of a model that `amend` has passed."""

    @abstractmethod
    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        """What a piece of a quantized layer's tensor becomes. The whole tensor, on `meta`, gives the shapes."""

    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        for name, spec in specs.items():
            if spec and spec.weights.block_rows == 1:
                inputs = model.get_submodule(name).in_features
                if inputs % (spec.weights.block_columns or 1):
                    self._refuse(f"{name}, whose {inputs} inputs are not whole blocks; --ignore it")
