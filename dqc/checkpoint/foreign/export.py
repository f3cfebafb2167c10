"""What it takes to write another tool's layout, and how a plan is fitted to what that layout can hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar, NoReturn

from torch import nn

from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.models.components import is_denoiser
from dqc.models.inventory import layer_at
from dqc.models.roles import Role
from dqc.planning.recipe import Granularity, Recipe, Setting
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec, spec_for
from dqc.speedups import States

Specs = Mapping[str, QuantSpec | None]


class Inputs(Enum):
    DYNAMIC = auto()
    STATIC = auto()
    UNQUANTIZED = auto()
    # Another format than the weights', or one that changes with the step.
    MIXED = auto()


@dataclass(frozen=True)
class LayerKind:
    """A quantized layer as another tool's reader sees it: what is stored and run, not how the codes were chosen."""

    method: str
    inputs: Inputs = Inputs.DYNAMIC
    granularity: Granularity = "channel"
    dual_scale: bool = False
    rotated: bool = False
    smoothed: bool = False
    low_rank: int = 0

    @classmethod
    def of(cls, spec: QuantSpec) -> LayerKind:
        weights, inputs = spec.weights, Inputs.STATIC if spec.static_activations else Inputs.DYNAMIC
        if spec.activations is None:
            inputs = Inputs.UNQUANTIZED
        elif spec.wide_steps or spec.activations.element != weights.decoded.element:
            inputs = Inputs.MIXED
        granularity: Granularity = (
            "tensor" if weights.is_per_tensor else "block" if weights.block_rows > 1 else "channel"
        )
        dual_scale = weights.outer_block is not None and not weights.has_tensor_scale
        return cls(spec.method, inputs, granularity, dual_scale, weights.rotation > 0, spec.smoothing, spec.low_rank)

    def __str__(self) -> str:
        words = {
            self.method: True,
            "per-tensor": self.granularity == "tensor",
            "128×128": self.granularity == "block",
            "dual-scale": self.dual_scale,
            "rotated": self.rotated,
            "weight-only": self.inputs is Inputs.UNQUANTIZED,
            "static": self.inputs is Inputs.STATIC,
            "with wide steps or another format for activations": self.inputs is Inputs.MIXED,
            "smoothed": self.smoothed,
            f"rank-{self.low_rank}": self.low_rank > 0,
        }
        return " ".join(word for word, applies in words.items() if applies)


class Layout:
    name: ClassVar[str]
    # The kinds of layer that it can hold.
    kinds: ClassVar[tuple[LayerKind, ...]]
    holds_time_table: ClassVar[bool] = False

    def __init__(self, recipe: Recipe) -> None:
        recipes = (recipe, *recipe.components.values())
        settings: list[Setting] = [*recipes, *(own for one in recipes for own in one.overrides.values())]
        self._named_speedups = {key for part in recipes for key in part.speedups}
        self._asks_for_rotation = any(setting.rotation for setting in settings)
        self._asks_for_activations = any(setting.activations not in (None, "none") for setting in settings)
        self._asks_for_granularity = any("granularity" in setting.model_fields_set for setting in settings)

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        """Switch off the defaults that the layout cannot hold, and refuse what was asked for and does not fit."""
        result = {}
        for component, decisions in selection.items():
            self._require_holds(component, model := models[component])
            result[component] = own = {name: self._amended(model, name, one) for name, one in decisions.items()}
            self._require_fit(model, {name: decision.spec for name, decision in own.items()})
            for name in self.scale_groups(model, own):
                if (spec := own[name].spec) and spec.gptq:
                    why = f"{own[name].why}; no GPTQ, since its scale is shared with the layers that it is fused with"
                    own[name] = replace(own[name], spec=replace(spec, gptq=False), why=why)
        return result

    def amend_speedups(self, speedups: Mapping[str, States]) -> dict[str, States]:
        """Switch off those that came by default. No layout holds any, so the others will be refused."""
        named = {
            component: {key: state for key, state in states.items() if key in self._named_speedups}
            for component, states in speedups.items()
        }
        return {component: states for component, states in named.items() if states}

    def scale_groups(self, model: nn.Module, decisions: Mapping[str, Decision]) -> dict[str, list[str]]:
        """Layer -> all the layers that must share its tensor scale, because the reader fuses them."""
        specs = {name: decision.spec for name, decision in decisions.items()}
        return {
            name: layers
            for layers in self._fusions(model, specs)
            for name in layers
            if len(layers) > 1 and (spec := specs.get(name)) and self._fused_layers_share_a_scale(spec)
        }

    def _require_holds(self, component: str, model: nn.Module) -> None:
        if not is_denoiser(component, model):
            self._refuse(f"a quantized {component}, since its readers quantize only the denoiser")

    def _kinds_for(self, model: nn.Module) -> tuple[LayerKind, ...]:
        return self.kinds

    def _fusions(self, model: nn.Module, specs: Specs) -> Iterable[list[str]]:
        """The sets of layers that the reader runs as one."""
        return ()

    def _fused_layers_share_a_scale(self, spec: QuantSpec) -> bool:
        return spec.weights.has_tensor_scale

    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        if not any(specs.values()):
            self._refuse("any of the layers that the recipe chose")
        kinds = self._kinds_for(model)
        for name, spec in specs.items():
            if spec and (kind := LayerKind.of(spec)) not in kinds:
                self._refuse(f"{kind}, as {name} would be. It holds: {', '.join(map(str, kinds))}")
        for first, *others in self._fusions(model, specs):
            for other in others:
                pair = specs.get(first), specs.get(other)
                if len({spec and (LayerKind.of(spec), spec.weights.rotation) for spec in pair}) > 1:
                    self._refuse(f"{first} and {other} treated differently, because its reader fuses them")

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
            spec, why = spec.rotated(0), f"{why}; no rotation, which {self.name} cannot hold"
        if spec.method == "fp8" and self._holds_only_as(spec, granularity="tensor") and not self._asks_for_granularity:
            per_tensor = spec_for("fp8", granularity="tensor", rotation=spec.weights.rotation)
            spec, why = replace(spec, weights=per_tensor.weights), f"{why}; one scale a tensor, as {self.name} needs"
        if spec.method == "nvfp4" and spec.activations and self._holds_only_as(spec, inputs=Inputs.STATIC):
            spec, why = replace(spec, static_activations=True), f"{why}; static activations, as {self.name} needs"
        return replace(decision, spec=spec, why=why)

    def _holds_only_as(self, spec: QuantSpec, **changed: Any) -> bool:
        kind = LayerKind.of(spec)
        return kind not in self.kinds and replace(kind, **changed) in self.kinds

    def _refuse(self, what: str) -> NoReturn:
        raise DqcError(f"The format {self.name} cannot hold {what}. Change the recipe, or write --format dqc.")


class FolderLayout(Layout, ABC):
    """diffusers' folders and names, with another tool's `quantization_config` and scales."""

    @abstractmethod
    def config(self, model: nn.Module) -> dict[str, Any]:
        """The quantization_config of a model that `amend` has passed."""

    @abstractmethod
    def pieces(self, piece: Piece, field: str, spec: QuantSpec) -> Iterator[Piece]:
        """What a piece of a quantized layer's tensor becomes. The whole tensor, on `meta`, gives the shapes."""

    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        super()._require_fit(model, specs)
        for name, spec in specs.items():
            if spec and spec.weights.block_rows == 1:
                inputs = model.get_parameter(f"{name}.weight").shape[1]
                if inputs % (spec.weights.block_columns or 1):
                    self._refuse(f"{name}, whose {inputs} inputs are not whole blocks; --ignore it")
