"""Decide, from a recipe and the models' structure, which layer gets which spec and which model which speed-ups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import nn

from dqc.errors import DqcError, suggest
from dqc.layers import QuantLayer, replacement_for
from dqc.models import structure
from dqc.models.components import ALONE, Kind, is_denoiser, named, qualified
from dqc.models.fusions import fused_parts
from dqc.models.inventory import other_tensors, weighted_layers
from dqc.models.patterns import Patterns
from dqc.models.roles import Role, role_of
from dqc.models.time_table import has_time_table
from dqc.planning import convolutions
from dqc.planning.recipe import Recipe, Setting
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.methods import spec_with_wide_steps
from dqc.speedups import SPEEDUPS, States, states_of


@dataclass(frozen=True)
class Decision:
    spec: QuantSpec | None
    # For people. Code reads the fields below.
    why: str
    role: Role = Role.LINEAR
    # The recipe asked for quantized activations, and the layer's role ruled them out.
    made_weight_only: bool = False
    # False if it is ignored, or if no pattern could make dqc quantize it.
    can_be_overridden: bool = True


# Component -> layer -> decision.
Selection = dict[str, dict[str, Decision]]


def recipes_by_component(recipe: Recipe, components: Mapping[str, Kind]) -> dict[str, Recipe]:
    """The recipe of each component that may change: every denoiser, and those that the recipe names."""
    for name in recipe.components:
        if ALONE in components:
            raise DqcError(f"The recipe names the component {name!r}, but this is one model. Remove `components`.")
        if name not in components:
            raise DqcError(
                f"The pipeline has no model {name!r}.{suggest(name, components)} It has: {', '.join(components)}."
            )
    recipes = dict.fromkeys(named(components, Kind.DENOISER), recipe) | recipe.components
    if not recipes and recipe.method != "none":
        raise DqcError(f"None of {', '.join(components)} is known as a denoiser. Name one under `components`.")
    return {name: own for name, own in recipes.items() if own.method != "none" or own.overrides}


def select(recipe: Recipe, recipes: Mapping[str, Recipe], models: Mapping[str, nn.Module]) -> Selection:
    """`recipes` comes from `recipes_by_component`, and `models` has a model for each of them."""
    for component in recipes:
        _require_untouched(component, models[component])
    layers = {component: dict(weighted_layers(models[component])) for component in recipes}
    if layers:
        listed = {component: [*own, *other_tensors(models[component])] for component, own in layers.items()}
        for component, model in models.items():
            for key, setting in (recipe.speedups | recipe.components.get(component, recipe).speedups).items():
                listed.setdefault(component, []).extend(SPEEDUPS[key].layers(model) if setting else ())
        require_matches(recipe.ignore, listed)
        followers = {component: layers[component] for component, own in recipes.items() if own is recipe}
        require_matches((*(recipe.include or ()), *recipe.overrides), followers)

    selection: Selection = {}
    for component, own in recipes.items():
        if own is not recipe:
            require_matches(own.ignore, {component: listed[component]})
            require_matches((*(own.include or ()), *own.overrides), {component: layers[component]})
        rules = _Rules(component, models[component], own, recipe)
        selection[component] = {name: rules.decide(name, layer) for name, layer in layers[component].items()}
        if own.method != "none" and own is not recipe:
            _require_effect({component: selection[component]})
    if recipe.method != "none":
        _require_effect(selection)
    return selection


def decide_unseen(recipe: Recipe, name: str) -> Decision:
    """For a linear layer of a server's own model, which is known by its name alone."""
    rules, layer = _Rules("transformer", nn.Module(), recipe, recipe), nn.Linear(1, 1, device="meta")
    return rules.decide_by_name(name, layer, not structure.looks_like_embedder_or_head(name))


def chosen_layers(selection: Selection) -> list[tuple[str, str, QuantSpec]]:
    """(component, layer, spec) for each layer that gets quantized."""
    return [(c, name, d.spec) for c, layers in selection.items() for name, d in layers.items() if d.spec]


class _Rules:
    def __init__(self, component: str, model: nn.Module, recipe: Recipe, top: Recipe) -> None:
        self.component, self.model, self.recipe, self.top = component, model, recipe, top
        self.blocks = tuple(f"{name}." for name in structure.repeated_blocks(model))
        self.uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self.ignore, self.overrides = Patterns((*top.ignore, *recipe.ignore)), Patterns(recipe.overrides)
        self.include = Patterns(recipe.include or ())
        self.named = {*(recipe.include or ()), *recipe.overrides}

    def decide(self, name: str, layer: nn.Module) -> Decision:
        """A fused projection follows its parts, so that a recipe means the same with and without fusing."""
        is_in_block = name.startswith(self.blocks) if self.blocks else None
        own = self.decide_by_name(name, layer, is_in_block)
        parts = {part: self.decide_by_name(part, layer, is_in_block) for part in fused_parts(self.model, name)}
        if not parts or self._patterns_of(name).difference(*map(self._patterns_of, parts)):
            return own
        if len({decision.spec for decision in parts.values()}) > 1:
            raise DqcError(
                f"The recipe treats {', '.join(parts)} differently, but they are fused into {name}. "
                "Treat them alike, or call unfuse_qkv_projections() first."
            )
        return next(iter(parts.values()))

    def decide_by_name(self, name: str, layer: nn.Module, is_in_block: bool | None) -> Decision:
        """`is_in_block` is None in a model with no repeated blocks."""
        role = role_of(self.model, name, layer)
        return replace(self._apply_rules(name, layer, role, is_in_block), role=role)

    def _apply_rules(self, name: str, layer: nn.Module, role: Role, is_in_block: bool | None) -> Decision:
        if pattern := self.ignore.last_matching(self.component, name):
            return Decision(None, f"ignored by {pattern!r}", can_be_overridden=False)
        if obstacle := self._obstacle(name, layer, role):
            return Decision(None, obstacle, can_be_overridden=False)
        if pattern := self.overrides.last_matching(self.component, name):
            return self._fit(self.recipe.overrides[pattern], name, role, f"overridden by {pattern!r}")
        if self.recipe.method == "none":
            return Decision(None, "the method is none")
        if self.recipe.include is not None:
            if pattern := self.include.last_matching(self.component, name):
                return self._fit(self.recipe, name, role, f"included by {pattern!r}")
            return Decision(None, "not included")
        if is_in_block is False:
            return Decision(None, "outside the repeated blocks")
        # The usual hint, "norm", also catches the modulation layers, which are a quarter of FLUX.
        if structure.is_hinted_sensitive(self.model, name) and role is not Role.MODULATION:
            return Decision(None, "the model marks it as sensitive")
        return self._fit(self.recipe, name, role, "in a repeated block" if is_in_block else "no blocks repeat")

    def _obstacle(self, name: str, layer: nn.Module, role: Role) -> str | None:
        if replacement_for(layer) is None:
            return f"{type(layer).__name__} is not supported"
        if self.uses[id(layer.weight)] > 1:
            return "its weight is shared"
        if 0 in layer.weight.shape:  # type: ignore[operator]
            return "its weight is empty"
        if role is Role.MODULATION and has_time_table(self.model):
            return "it reads a table of the time, and is small already"
        is_named = not self.named.isdisjoint({name, qualified(self.component, name)})
        if structure.is_fp32_island(self.model, name) and not is_named:
            return "the model keeps it in FP32"
        if role is Role.ROUTER and not is_named:
            return "a router, where a small error picks another expert"
        return None

    def _fit(self, setting: Setting, name: str, role: Role, why: str) -> Decision:
        kind, spec = None, setting.spec
        if (
            role is Role.CONVOLUTION
            and spec
            and spec.is_calibrated
            and type(self.model.get_submodule(name)) is not nn.Conv2d
        ):
            setting, why = (
                setting.model_copy(update=convolutions.UNCALIBRATED),
                f"{why}; only a plain Conv2d is calibrated",
            )
        if setting.method != "none" and setting.activations != "none":
            kind = {Role.CONVOLUTION: "a convolution", Role.MODULATION: "modulation"}.get(role)
            inherits = setting.activations is None and "none" in (self.recipe.activations, self.top.activations)
            may_be_w8a8 = role is Role.CONVOLUTION and not inherits
            if may_be_w8a8 and (spec := convolutions.w8a8_spec(self.component, self.model, name, setting, self.recipe)):
                return Decision(spec, why)
            if kind or inherits:
                setting, why = setting.model_copy(update={"activations": "none"}), f"{why}; {kind}" if kind else why
        spec = setting.spec
        if spec and spec.activations and self.recipe.wide_steps:
            if not is_denoiser(self.component, self.model):
                raise DqcError(f"wide_steps is for denoisers, and {self.component} has no steps. Remove it there.")
            spec = spec_with_wide_steps(spec, self.recipe.wide_steps, self.recipe.wide_activations)
        return Decision(spec, why, made_weight_only=kind is not None)

    def _patterns_of(self, name: str) -> set[str]:
        lists = (self.ignore, self.overrides, self.include)
        return {pattern for patterns in lists for pattern in patterns.matching(self.component, name)}


def require_matches(patterns: tuple[str, ...], layers: Mapping[str, Collection[str]]) -> None:
    names = [(component, name) for component in layers for name in layers[component]]
    for pattern, matched in Patterns(patterns).layers_matched(names).items():
        if matched:
            continue
        bare = pattern.strip("*. ")
        parts = {part for _, name in names for part in name.split(".")}
        guesses = [f"{bare}.*", f"*.{bare}", f"*.{bare}.*", pattern.lower()]
        working = [guess for guess, found in Patterns(guesses).layers_matched(names).items() if found]
        advice = f" Did you mean {working[0]!r}?" if working else suggest(bare, {n for _, n in names} | parts)
        raise DqcError(f"The pattern {pattern!r} matches no layer.{advice} `dqc inspect MODEL --layers` lists them.")


def _require_untouched(component: str, model: nn.Module) -> None:
    label = component or "The model"
    if isinstance(model, structure.WEIGHTED):
        raise DqcError("A lone layer cannot be replaced in place. Wrap it: torch.nn.Sequential(layer).")
    if any(isinstance(module, QuantLayer) for module in model.modules()) or getattr(model, "is_quantized", False):
        raise DqcError(f"{label} is already quantized, and doing it twice adds the errors. Start from the original.")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise DqcError(
            f"{label} has LoRA adapters. To merge them, call fuse_lora() and unload_lora_weights() first; "
            "to keep them swappable, load them after quantizing."
        )


def _require_effect(selection: Selection) -> None:
    decisions = [decision for layers in selection.values() for decision in layers.values()]
    if not any(decision.spec for decision in decisions):
        reasons = ", ".join(f"{why} ({count})" for why, count in Counter(d.why for d in decisions).most_common(3))
        where = f" of {', '.join(selection)}" if any(selection) else ""
        raise DqcError(
            f"The recipe quantizes no layer{where}: {reasons or 'there is no linear layer or convolution to choose'}. "
            "Widen `include` or narrow `ignore`; the method none changes nothing on purpose."
        )


def choose_speedups(recipe: Recipe, models: Mapping[str, nn.Module]) -> dict[str, States]:
    """What changes for each model. A speed-up that the recipe leaves out stays as the model has it."""
    chosen: dict[str, States] = {}
    for component, model in models.items():
        part = recipe.components.get(component, Recipe(method="none"))
        settings = (recipe.speedups if is_denoiser(component, model) else {}) | part.speedups
        if convolutions.is_fused(component, model, recipe if component == ALONE else part):
            settings = {convolutions.FUSION: True} | settings
        ignore = Patterns((*recipe.ignore, *part.ignore))
        for key, setting in settings.items():
            state = setting and SPEEDUPS[key].state_for(setting, component, model, ignore)
            if state != SPEEDUPS[key].state_of(model):
                chosen.setdefault(component, {})[key] = state
    if any(recipe.speedups.values()):
        if not any(is_denoiser(component, model) for component, model in models.items()):
            raise DqcError(f"None of {', '.join(models)} is known as a denoiser. Name one under `components`.")
        if recipe.method == "none":  # Otherwise the choice of weights has checked them.
            names = {
                component: [name for name, _ in (*model.named_modules(), *model.named_parameters())]
                for component, model in models.items()
            }
            require_matches(recipe.ignore, names)
    return chosen


def require_no_speedups(models: Mapping[str, nn.Module], where: str) -> None:
    """For another tool's layout, which has no place for them."""
    if keys := sorted({key for model in models.values() for key in states_of(model)}):
        raise DqcError(
            f"{where} cannot hold {' or '.join(keys)}, which only dqc runs. Set that to none, or write --format dqc."
        )
