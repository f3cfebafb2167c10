"""Which speed-ups a recipe gives to which model."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from dqc.errors import DqcError, suggest
from dqc.models.components import is_denoiser
from dqc.models.patterns import Patterns
from dqc.planning.recipe import Recipe
from dqc.speedups import SPEEDUPS, States, states_of


def choose_speedups(recipe: Recipe, models: Mapping[str, nn.Module]) -> dict[str, States]:
    """What changes for each model. A speed-up that the recipe leaves out stays as the model has it."""
    chosen: dict[str, States] = {}
    for component, model in models.items():
        part = recipe.components.get(component, Recipe(method="none"))
        settings = (recipe.speedups if is_denoiser(component, model) else {}) | part.speedups
        ignore = Patterns((*recipe.ignore, *part.ignore))
        for key, setting in settings.items():
            state = setting and SPEEDUPS[key].state_for(setting, component, model, ignore)
            if state != SPEEDUPS[key].state_of(model):
                chosen.setdefault(component, {})[key] = state
    if any(recipe.speedups.values()):
        if not any(is_denoiser(component, model) for component, model in models.items()):
            raise DqcError(f"None of {', '.join(models)} is known as a denoiser. Name one under `components`.")
        if recipe.method == "none":  # Otherwise the choice of weights has checked them.
            _require_matches(recipe.ignore, models)
    return chosen


def require_no_speedups(models: Mapping[str, nn.Module], where: str) -> None:
    """For another tool's layout, which has no place for them."""
    if keys := sorted({key for model in models.values() for key in states_of(model)}):
        raise DqcError(
            f"{where} cannot hold {' or '.join(keys)}, which only dqc runs. Set that to none, or write --format dqc."
        )


def _require_matches(patterns: tuple[str, ...], models: Mapping[str, nn.Module]) -> None:
    names = [
        (component, name)
        for component, model in models.items()
        for name, _ in (*model.named_modules(), *model.named_parameters())
    ]
    for pattern, matched in Patterns(patterns).layers_matched(names).items():
        if not matched:
            advice = suggest(pattern, (name for _, name in names))
            raise DqcError(f"The pattern {pattern!r} matches no layer.{advice} Remove it, or mend it.")
