"""A recipe's `attention` and `step_cache`: the settings that make a model faster and change none of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dqc.errors import DqcError, suggest
from dqc.models import structure
from dqc.models.attention import attention_layers
from dqc.models.patterns import Patterns
from dqc.planning.recipe import Recipe
from dqc.speedups.attention import quantized_attentions, set_attention
from dqc.speedups.step_cache import forward
from dqc.speedups.step_cache.schedule import StepSchedule, parse_schedule


@dataclass(frozen=True)
class Speedups:
    """Of one model."""

    # Attention layer -> int8 or fp8.
    attention: dict[str, str] = field(default_factory=dict)
    step_cache: StepSchedule | None = None

    def __bool__(self) -> bool:
        return bool(self.attention or self.step_cache)

    @classmethod
    def of(cls, model: nn.Module) -> Speedups:
        modes = {name: layer.attention_mode for name, layer in quantized_attentions(model).items()}
        return cls(modes, forward.step_cache_of(model))

    @classmethod
    def parse(cls, stored: Any) -> Speedups:
        """From a model's quantization_config, if it is dqc's."""
        if not isinstance(stored, Mapping) or stored.get("quant_method") != "dqc":
            return cls()
        modes = stored.get("attention", {})
        if not isinstance(modes, dict) or not all(mode in ("int8", "fp8") for mode in modes.values()):
            raise DqcError(f"The checkpoint's attention is {modes!r:.80}, which this dqc does not know. Upgrade dqc.")
        return cls(modes, parse_schedule(stored.get("step_cache")))

    def to_dict(self) -> dict[str, Any]:
        schedule = list(self.step_cache) if isinstance(self.step_cache, tuple) else self.step_cache
        return {key: value for key, value in (("attention", self.attention), ("step_cache", schedule)) if value}

    def apply(self, model: nn.Module) -> None:
        """Make these the model's settings, in place of those that it has."""
        layers = attention_layers(model) if self.attention else {}
        if unknown := self.attention.keys() - layers.keys():
            raise DqcError(
                f"The checkpoint quantizes the attention {min(unknown)}, but {type(model).__name__} has no such layer. "
                "Restore its config.json, or quantize the model again with this diffusers."
            )
        for name, layer in (layers | quantized_attentions(model)).items():
            set_attention(layer, self.attention.get(name, "none"))
        forward.set_step_cache(model, self.step_cache)


def sped_up_components(recipe: Recipe) -> list[str]:
    """The components, other than denoisers, whose own recipe has either setting."""
    return [name for name, own in recipe.components.items() if own.attention != "none" or own.step_cache]


def choose_speedups(recipe: Recipe, models: Mapping[str, nn.Module]) -> dict[str, Speedups]:
    """For each model that the recipe changes. A key that it leaves out stays as the model has it."""
    chosen = {}
    for component, model in models.items():
        own = [recipe.components[component]] if component in recipe.components else []
        recipes = [*own, recipe] if structure.is_denoiser(component) else own
        attention, schedule = (_setting(recipes, key) for key in ("attention", "step_cache"))
        before = Speedups.of(model)
        after = Speedups(
            _attention(component, model, attention.attention, [recipe, *own]) if attention else before.attention,
            _step_cache(component, model, schedule.step_cache) if schedule else before.step_cache,
        )
        if after != before:
            chosen[component] = after
    if (recipe.attention != "none" or recipe.step_cache) and not any(map(structure.is_denoiser, models)):
        raise DqcError(f"None of {', '.join(models)} is known as a denoiser. Name one under `components`.")
    if recipe.attention != "none" and recipe.method == "none":  # Otherwise the choice of weights has checked them.
        _require_matches(recipe.ignore, models)
    return chosen


def require_no_speedups(models: Mapping[str, nn.Module], where: str) -> None:
    """For another tool's layout, which has no place for them."""
    if keys := sorted({key for model in models.values() for key in Speedups.of(model).to_dict()}):
        raise DqcError(
            f"{where} cannot hold {' or '.join(keys)}, which only dqc runs. Set that to none, or write --format dqc."
        )


def _setting(recipes: list[Recipe], key: str) -> Recipe | None:
    """The first recipe that gives the key."""
    return next((recipe for recipe in recipes if key in recipe.model_fields_set), None)


def _attention(component: str, model: nn.Module, mode: str, recipes: list[Recipe]) -> dict[str, str]:
    if mode == "none":
        return {}
    label, layers = component or "The model", attention_layers(model)
    ignore = Patterns(pattern for recipe in recipes for pattern in recipe.ignore)
    if not (chosen := [name for name in layers if not ignore.matching(component, name)]):
        why = f"`ignore` covers all {len(layers)} of its attention layers" if layers else "its blocks have none"
        raise DqcError(f"{label} gets no quantized attention: {why}. Remove `attention`, or narrow `ignore`.")
    if wrapped := [name for name in chosen if "forward" in vars(layers[name])]:
        raise DqcError(
            f"The forward of {wrapped[0]} is compiled or wrapped by a hook, so its attention cannot be replaced. "
            "Quantize first, and compile, offload or enable parallelism afterwards."
        )
    return dict.fromkeys(chosen, mode)


def _step_cache(component: str, model: nn.Module, schedule: StepSchedule | None) -> StepSchedule | None:
    if schedule and not structure.is_denoiser(component):
        raise DqcError(f"step_cache is for denoisers, and {component} has no steps. Remove it there.")
    if schedule:
        forward.require_workable(model, None, {})
    return schedule


def _require_matches(patterns: tuple[str, ...], models: Mapping[str, nn.Module]) -> None:
    names = [
        (c, name) for c, model in models.items() for name, _ in (*model.named_modules(), *model.named_parameters())
    ]
    for pattern, matched in Patterns(patterns).layers_matched(names).items():
        if not matched:
            advice = suggest(pattern, (name for _, name in names))
            raise DqcError(f"The pattern {pattern!r} matches no layer.{advice} Remove it, or mend it.")
