"""What `--goal speed` tries on the decoder. It runs once, after the steps, so it is chosen last."""

from __future__ import annotations

from collections.abc import Iterator

from dqc.errors import DqcError
from dqc.models.components import Kind, named
from dqc.planning.recipe import Recipe
from dqc.tools.runs.model_run import ModelRun

# The faster first.
INT8, EXACT = Recipe(method="int8"), Recipe.of({"method": "none", "fuse_convolutions": True})
# Autoencoder -> its recipe.
Decoders = dict[str, Recipe]


def decoders_to_try(reference: ModelRun, base: Recipe | None) -> list[Decoders]:
    """What `base` says of an autoencoder holds. If it quantizes nothing, neither does the decoder."""
    names = named(reference.plan.kinds, Kind.AUTOENCODER)
    if given := decoders_of(base, reference) if base else {}:
        return [given] if any(map(changes_something, given.values())) else []
    settings = (EXACT,) if base and base.method == "none" else (INT8, EXACT)
    return [decoders for setting in settings if (decoders := dict(_willing(reference, names, setting)))]


def decoders_of(recipe: Recipe, reference: ModelRun) -> Decoders:
    names = named(reference.plan.kinds, Kind.AUTOENCODER)
    return {name: setting for name, setting in recipe.components.items() if name in names}


def without(recipe: Recipe, decoders: Decoders) -> Recipe:
    kept = {name: setting for name, setting in recipe.components.items() if name not in decoders}
    return recipe.model_copy(update={"components": kept})


def label_of(decoders: Decoders) -> str:
    return ", ".join(f"{name}: {setting.label}" for name, setting in decoders.items())


def quantizes(recipe: Recipe) -> bool:
    return recipe.method != "none" or bool(recipe.overrides)


def changes_something(recipe: Recipe) -> bool:
    is_active = quantizes(recipe) or any(recipe.speedups.values())
    return is_active or any(map(changes_something, recipe.components.values()))


def _willing(reference: ModelRun, names: list[str], setting: Recipe) -> Iterator[tuple[str, Recipe]]:
    """One may be quantized already, or have no layer for the setting, as many of sound's have not."""
    for name in names:
        try:
            reference.draft_plan(Recipe(method="none", components={name: setting}))
        except DqcError:
            continue
        yield name, setting
