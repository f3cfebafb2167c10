"""What it takes to write another tool's layout, and how a plan is fitted to what that layout can hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NoReturn

from torch import nn

from dqc.checkpoint.foreign import omni_names
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.planning import structure
from dqc.planning.recipe import Recipe, Setting
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec, spec_for


class Layout(ABC):
    name: ClassVar[str]
    # The kinds of layer that it can hold, by `kind_of`.
    kinds: ClassVar[tuple[str, ...]]
    # Whether its reader is vLLM-Omni: one kind for a whole model, with fused layers and some that stay dense.
    is_for_omni: ClassVar[bool] = True

    def __init__(self, recipe: Recipe) -> None:
        recipes = (recipe, *recipe.components.values())
        self._settings: list[Setting] = [*recipes, *(own for one in recipes for own in one.overrides.values())]

    @abstractmethod
    def config(self, model: nn.Module) -> dict[str, Any]:
        """The quantization_config of a model that `amend` has passed."""

    @abstractmethod
    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        """What a piece of a quantized layer's tensor becomes. The whole tensor, on `meta`, gives the shapes."""

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        """Switch off the defaults that the layout cannot hold, and refuse what was asked for and does not fit."""
        result = {}
        for component, decisions in selection.items():
            if not structure.is_denoiser(component):
                self._refuse(f"a quantized {component}, since its readers quantize only the denoiser")
            model = models[component]
            result[component] = {name: self._amended(model, name, own) for name, own in decisions.items()}
            self._require_fit({name: own.spec for name, own in result[component].items()})
        return result

    def _amended(self, model: nn.Module, name: str, decision: Decision) -> Decision:
        spec, why, layer = decision.spec, decision.why, model.get_submodule(name)
        if spec is None:
            return decision
        tables = (omni_names.ALWAYS_DENSE, omni_names.DENSE_IN_STOCK_METHODS) if self.is_for_omni else ()
        if any(fnmatchcase(name, glob) for table in tables for glob in table.get(type(model).__name__, ())):
            return Decision(None, "vLLM-Omni keeps it dense")
        if not isinstance(layer, nn.Linear):
            return Decision(None, f"{self.name} holds no convolutions")
        if self.is_for_omni and why.endswith("modulation"):
            return Decision(None, f"modulation, which {self.name} cannot hold weight-only")
        if spec.weights.rotation and not any(setting.rotation for setting in self._settings):
            spec, why = spec.rotated(0), f"{why}; no rotation, which {self.name} cannot hold"
        is_default = not any("granularity" in setting.model_fields_set for setting in self._settings)
        if kind_of(spec) in ("fp8", "fp8 static") and kind_of(spec) not in self.kinds and is_default:
            spec = replace(spec, weights=spec_for("fp8", granularity="tensor").weights)
            why += f"; one scale a tensor, as {self.name} needs"
        if kind_of(spec) == "nvfp4" and "nvfp4 static" in self.kinds:
            spec, why = replace(spec, static_activations=True), f"{why}; static activations, as {self.name} needs"
        if layer.in_features % (spec.weights.block_columns or 1) and spec.weights.block_rows == 1:
            self._refuse(f"{name}, whose {layer.in_features} inputs are not whole blocks; --ignore it")
        return Decision(spec, why)

    def _require_fit(self, specs: Mapping[str, QuantSpec | None]) -> None:
        kinds = {kind_of(spec): name for name, spec in specs.items() if spec}
        if not kinds:
            self._refuse("any of the layers that the recipe chose")
        for kind, name in kinds.items():
            if kind not in self.kinds:
                self._refuse(f"{kind}, as {name} would be. It holds: {', '.join(self.kinds)}")
        if not self.is_for_omni:
            return
        if len(kinds) > 1:
            self._refuse(f"{' and '.join(kinds)} in one model")
        fused: dict[str, str] = {}
        for name, spec in specs.items():
            if (specs[first := fused.setdefault(omni_names.fused_name(name), name)] is None) != (spec is None):
                self._refuse(f"{first} and {name} treated differently, because its reader fuses them")

    def _refuse(self, what: str) -> NoReturn:
        raise DqcError(f"The format {self.name} cannot hold {what}. Change the recipe, or write --format dqc.")


def kind_of(spec: QuantSpec) -> str:
    """The label, less what only says how the codes were chosen."""
    label = spec.rotated(0).label + " rotated" * bool(spec.weights.rotation)
    return " ".join(word for word in label.split() if word not in ("up", "floor", "gptq", "unrotated"))
