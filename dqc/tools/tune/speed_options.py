"""What `--goal speed` may choose from. It is worked out from configs, before any picture is made."""

from __future__ import annotations

import inspect
from dataclasses import dataclass

from dqc.backends import native_methods
from dqc.errors import DqcError
from dqc.io.sizes import format_bytes
from dqc.models import classes, structure
from dqc.planning.recipe import Recipe
from dqc.quant_methods import METHODS
from dqc.speedups.step_cache.forward import obstacle
from dqc.speedups.step_cache.schedule import StepSchedule, computed_steps
from dqc.tools.compare.live import LiveCandidate
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.tune.ranking import uncalibrated_plan

# For a pipeline that does not say how many steps it takes. A share fits any number, so this sets only the grain.
USUAL_STEPS = 50
# When only emulated or trellis-coded methods fit, the largest few are the closest and the quickest to decode.
MOST_SLOW_METHODS = 3


@dataclass(frozen=True)
class SpeedOptions:
    # No weights quantized. It has the starting recipe's attention, if that sets one.
    plain: Recipe
    plain_fits: bool
    # Each fits the size limit.
    weights: list[Recipe]
    attention: list[str]
    steps: int
    # From the fewest computed steps up. None computes them all.
    schedules: list[StepSchedule | None]
    notes: list[str]

    @classmethod
    def of(cls, reference: ModelRun, base: Recipe, any_method: bool, max_bytes: int | None) -> SpeedOptions:
        """An attention or step cache that `base` sets is kept. Its weights may be dropped, for being slower."""
        keys, notes = base.to_dict(), []
        steps, why_not = _steps_of(reference), _cache_obstacle(reference)
        if keys.pop("step_cache", None):
            schedules = [base.step_cache]
        elif why_not:
            schedules, notes = [None], [f"No step cache was tried: {why_not}"]
        else:
            schedules = [*(_share(count, steps) for count in range(2, steps)), None]
        plain = Recipe.of({"method": "none", "attention": keys.get("attention"), "ignore": keys.get("ignore")})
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
        modes = [] if "attention" in keys or not _takes_attention(reference, plain) else ["int8", "fp8"]
        return cls(plain, plain_fits, weights, modes, steps, schedules, notes)

    def calls(self, place: int) -> int:
        """How many steps the schedule at that place computes."""
        schedule = self.schedules[place]
        if isinstance(schedule, float):
            return len(computed_steps(schedule, self.steps))
        return len(schedule) if schedule else self.steps


def _sized_weights(
    reference: ModelRun, base: Recipe, any_method: bool, limit: float, plain_fits: bool
) -> list[tuple[Recipe, int]]:
    def with_method(name: str) -> Recipe:
        return Recipe.of(base.to_dict() | {"method": name})

    def sized(recipe: Recipe) -> tuple[Recipe, int]:
        """The text encoders run once a picture, so they are quantized only to make room."""
        size = uncalibrated_plan(reference, recipe).bytes
        names = (part.name for part in reference.plan.components if part.name.startswith("text_encoder"))
        encoder = Recipe(method=recipe.method, activations="none")
        if size <= limit or not (encoders := dict.fromkeys(set(names) - recipe.components.keys(), encoder)):
            return recipe, size
        smaller = recipe.model_copy(update={"components": dict(sorted((recipe.components | encoders).items()))})
        return smaller, uncalibrated_plan(reference, smaller).bytes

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


def _takes_attention(reference: ModelRun, plain: Recipe) -> bool:
    try:
        uncalibrated_plan(reference, plain.model_copy(update={"attention": "int8"}))
    except DqcError:  # It has none, or hooks are in the way.
        return False
    return True


def _cache_obstacle(reference: ModelRun) -> str | None:
    candidate, sampling = reference.candidate, reference.conditions.sampling
    live = structure.models_of(candidate.pipe).values() if isinstance(candidate, LiveCandidate) else [None]
    return next(filter(None, (obstacle(model, sampling.new_scheduler(), sampling.arguments) for model in live)), None)


def _steps_of(reference: ModelRun) -> int:
    candidate, arguments = reference.candidate, reference.conditions.sampling.arguments
    if listed := next((arguments[name] for name in ("sigmas", "timesteps") if name in arguments), None):
        return len(listed)
    if isinstance(candidate, LiveCandidate):
        pipeline_class = type(candidate.pipe)
    else:
        pipeline_class = classes.find_class("diffusers", (candidate.source.pipeline_index or {})["_class_name"])
    parameter = inspect.signature(pipeline_class.__call__).parameters.get("num_inference_steps")
    steps = arguments.get("num_inference_steps", parameter and parameter.default)
    return steps if isinstance(steps, int) else USUAL_STEPS


def _share(count: int, steps: int) -> float:
    """With just enough digits to compute `count` steps."""
    return round(count / steps, max(len(str(steps)), 2))
