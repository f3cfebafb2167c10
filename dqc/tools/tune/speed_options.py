"""What `--goal speed` may choose from. It is worked out from configs, before any picture is made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dqc.backends import native_methods
from dqc.errors import DqcError
from dqc.io.sizes import format_bytes
from dqc.models.components import Kind, named
from dqc.planning.recipe import Recipe
from dqc.quant_methods import METHODS
from dqc.speedups import SPEEDUPS
from dqc.speedups.base import Speedup
from dqc.tools.runs.model_run import ModelRun

# Some of a recipe's keys.
Keys = dict[str, Any]
# For a pipeline that does not say how many steps it takes. A share fits any number, so this sets only the grain.
USUAL_STEPS = 50
# When only emulated or trellis-coded methods fit, the largest few are the closest and the quickest to decode.
MOST_SLOW_METHODS = 3


@dataclass(frozen=True)
class SpeedOptions:
    # No weights quantized. It has those of the starting recipe's speed-ups that skip no steps.
    plain: Recipe
    plain_fits: bool
    # Each fits the size limit.
    weights: list[Recipe]
    # For each speed-up that skips no steps, its settings.
    alternatives: list[list[Keys]]
    steps: int
    # How many steps are computed -> the keys for that, from the fewest up.
    schedules: dict[int, Keys]
    notes: list[str]

    @classmethod
    def of(cls, reference: ModelRun, base: Recipe, any_method: bool, max_bytes: int | None) -> SpeedOptions:
        """A speed-up that `base` sets is kept. Its weights may be dropped, for being slower."""
        sampling = reference.conditions.sampling
        steps = sampling.pipeline.step_count(sampling.arguments) or USUAL_STEPS
        skipping = [key for key in base.speedups if SPEEDUPS[key].skips_steps]
        keys = {key: value for key, value in base.to_dict().items() if key not in skipping}
        plain = Recipe.of({"method": "none"} | {key: keys.get(key) for key in ("ignore", *SPEEDUPS)})
        schedules: dict[int, Keys] = {steps: {}}
        alternatives, notes = [], []
        for key, speedup in SPEEDUPS.items():
            if key in base.speedups:
                if speedup.skips_steps and (setting := base.speedups[key]):
                    schedules = {speedup.computed_steps(setting, steps): {key: setting}}
                continue
            try:
                settings = _trials(speedup, reference, plain, steps)
            except DqcError as error:
                notes.append(f"No {speedup.title} was tried. {error}")
                continue
            if speedup.skips_steps:
                schedules = {speedup.computed_steps(setting, steps): {key: setting} for setting in settings} | schedules
            else:
                alternatives.append([{key: setting} for setting in settings])
        limit = float("inf") if max_bytes is None else max_bytes
        plain_fits = reference.plan.bytes <= limit
        sized = _sized_weights(reference, Recipe.of(keys), any_method, limit, plain_fits)
        weights = [recipe for recipe, size in sized if size <= limit]
        if not plain_fits and not weights:
            least = min([reference.plan.bytes, *(size for _, size in sized)])
            cure = "quantize more layers with --recipe" if any_method else "leave the method out, to try them all"
            raise DqcError(
                f"Nothing fits in {format_bytes(int(limit))}: the smallest recipe takes {format_bytes(least)}. "
                f"Raise --max-size, or {cure}."
            )
        return cls(plain, plain_fits, weights, alternatives, steps, schedules, notes)


def _trials(speedup: Speedup, reference: ModelRun, plain: Recipe, steps: int) -> list[Any]:
    """Planning the first shows whether the model can take them."""
    sampling = reference.conditions.sampling
    defaults = {name: argument.default for name, argument in sampling.pipeline.arguments.items()}
    settings = list(speedup.trials(steps, sampling.new_scheduler(), defaults | dict(sampling.arguments)))
    for setting in settings[:1]:
        reference.draft_plan(plain.with_keys(**{speedup.key: setting}))
    return settings


def _sized_weights(
    reference: ModelRun, base: Recipe, any_method: bool, limit: float, plain_fits: bool
) -> list[tuple[Recipe, int]]:
    def with_method(name: str) -> Recipe:
        return base.with_keys(method=name)

    def sized(recipe: Recipe) -> tuple[Recipe, int]:
        """The text encoders run once a picture, so they are quantized only to make room."""
        size = reference.draft_plan(recipe).bytes
        names = named(reference.plan.kinds, Kind.TEXT_ENCODER)
        encoder = Recipe(method=recipe.method, activations="none")
        if size <= limit or not (encoders := dict.fromkeys(set(names) - recipe.components.keys(), encoder)):
            return recipe, size
        smaller = recipe.model_copy(update={"components": dict(sorted((recipe.components | encoders).items()))})
        return smaller, reference.draft_plan(smaller).bytes

    if not any_method:
        return [sized(base)] if base.method != "none" else []
    if any(row.spec for row in reference.plan):  # It is quantized already.
        return []
    fast = [name for name in native_methods(reference.conditions.device) if not METHODS[name].trellis]
    found = [sized(with_method(name)) for name in fast]
    if plain_fits or any(size <= limit for _, size in found):
        return found
    slow = sorted((sized(with_method(name)) for name in METHODS if name not in fast), key=lambda pair: -pair[1])
    return [pair for pair in slow if pair[1] <= limit][:MOST_SLOW_METHODS] or slow
