"""Say a set of per-layer settings in as few overrides as can be found."""

from __future__ import annotations

import glob
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dqc.models.patterns import Patterns
from dqc.plan import LayerPlan, Plan
from dqc.planning.recipe import Recipe, Setting


def with_overrides(recipe: Recipe, overrides: Mapping[str, Setting]) -> Recipe:
    """The new ones go last, where they win."""
    kept = {pattern: setting for pattern, setting in recipe.overrides.items() if pattern not in overrides}
    return recipe.model_copy(update={"overrides": kept | dict(overrides)})


def with_components(recipe: Recipe, settings: Mapping[str, Setting]) -> Recipe:
    added = {name: Recipe(**setting.model_dump(exclude_defaults=True)) for name, setting in settings.items()}
    return recipe.model_copy(update={"components": recipe.components | added})


def exact_pattern(name: str) -> str:
    return glob.escape(_without_adapter(name))


def short_overrides(plan: Plan, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """`settings` is by full name. A pattern is used only if every layer that it matches has its setting."""
    settings = {_without_adapter(name): setting for name, setting in settings.items()}
    every = [replace(row, name=_without_adapter(row.name)) for row in plan]
    rows = [row for row in every if row.full_name in settings]
    is_alone = len({row.component for row in plan}) == 1
    patterns = Patterns(dict.fromkeys(pattern for row in rows for pattern in _patterns(row, is_alone)))
    covers: dict[str, set[str]] = {}
    for pattern, matched in patterns.layers_matched((row.component, row.name) for row in every).items():
        if matched <= settings.keys() and len({settings[name] for name in matched}) == 1:
            covers[pattern] = matched
    overrides, left = {}, set(settings)
    while left:
        # Of patterns that do as much, the one with fewer wildcards says more.
        pattern = max(covers, key=lambda pattern: (len(covers[pattern] & left), -pattern.count("*"), len(pattern)))
        overrides[pattern] = settings[min(covers[pattern])]
        left -= covers.pop(pattern)
    return dict(sorted(overrides.items()))


def _without_adapter(name: str) -> str:
    """A live pipeline's LoRA adapter wraps the layer, but recipes name it as the model does."""
    return name.removesuffix(".base_layer")


def _patterns(row: LayerPlan, is_alone: bool) -> Iterator[str]:
    """The name and each of its prefixes, with any of their numbers replaced by a wildcard."""
    parts = glob.escape(row.name if is_alone else row.full_name).split(".")
    for length in range(1, len(parts) + 1):
        choices = [(part, "*") if part.isdigit() else (part,) for part in parts[:length]]
        for chosen in itertools.product(*choices):
            yield ".".join(chosen) + ".*" * (length < len(parts))
