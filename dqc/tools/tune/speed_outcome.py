"""`--goal speed`: confirm the fastest recipe on unseen samples, and say where its speed and its error come from."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dqc.generation.sampling import Sample
from dqc.planning.recipe import Recipe
from dqc.speedups import SPEEDUPS
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.convolutions import LABEL, W8A8, Convolutions
from dqc.tools.tune.decoders import (
    Decoders,
    changes_something,
    decoders_of,
    decoders_to_try,
    label_of,
    quantizes,
    without,
)
from dqc.tools.tune.schema import COMPILING, DECODER, WEIGHTS, Point, Speed, Stage, TimedPoint
from dqc.tools.tune.speed_options import SpeedOptions
from dqc.tools.tune.speed_search import TIMED_SAMPLES, Choice, SpeedSearch
from dqc.tools.tune.task import MARGINS, Outcome, Task


def tune_for_speed(task: Task, options: SpeedOptions, compile: bool, base: Recipe | None) -> Outcome:
    search = SpeedSearch(task, options, compile, decoders_to_try(task.reference, base), Convolutions.of(task, base))
    for tries, (margin, samples) in enumerate(zip(MARGINS, task.unseen, strict=True), 1):  # noqa: B007
        found = search.fastest(margin)
        choice = found or _closest(search)
        run = search.run(recipe := choice.whole_recipe, compile)
        confirmed = task.score(run, samples, len(choice.raised))[0]
        if not confirmed.failures or found is None:
            break
        search.failed.append(choice)

    reference, calls = task.reference, choice.calls
    exact = _timed(task, reference, samples, "reference", options.steps)
    stages = [
        Stage(cause=cause, **dict(_timed(task, search.run(part, compile), samples, _name(part, compile, task), steps)))
        for cause, part, steps in _stages(recipe, decoders_of(recipe, reference), compile, options.steps, calls)
    ]
    fewer = _with_fewer_steps(search, calls)
    speed = Speed(
        reference=exact,
        stages=stages,
        fewer_steps=_timed(task, fewer, samples, f"{calls} steps", calls) if fewer else None,
        tried=list(_tried(search, exact.seconds)),
        slower={label: 1 / ratio for label, ratio in search.slower.items()},
    )
    frontier = [point for point, _ in search.scored.values()]
    notes = [*options.notes, *search.notes, *_notes(speed, confirmed, compile, reference)]
    return Outcome(recipe, run, tries, confirmed, exact.point(), frontier, choice.raised, [], notes, speed)


def _closest(search: SpeedSearch) -> Choice:
    """For when nothing meets the budget."""
    options, limit = search.options, search.task.max_bytes
    search.score(search.at(Choice(options.plain if options.plain_fits else options.weights[0]), max(options.schedules)))
    fitting = {one: point for one, (point, _) in search.scored.items() if limit is None or point.weight_bytes <= limit}
    return min(fitting, key=lambda one: fitting[one].badness)


def _stages(
    whole: Recipe, decoders: Decoders, compile: bool, steps: int, calls: int
) -> Iterator[tuple[str, Recipe, int]]:
    """From the reference to the recipe, adding one thing at a time, and skipping steps first."""
    so_far, recipe = Recipe(method="none"), without(whole, decoders)
    if compile:
        yield COMPILING, so_far, steps
    settings = {key: setting for key, setting in recipe.speedups.items() if setting}
    keys = sorted(settings, key=lambda key: not SPEEDUPS[key].skips_steps)
    for key in keys:
        so_far = so_far.with_keys(ignore=recipe.ignore, **{key: settings[key]})
        yield key, recipe if key == keys[-1] and not quantizes(recipe) else so_far, calls
    if quantizes(recipe):
        yield WEIGHTS, recipe, calls
    if any(map(changes_something, decoders.values())):
        yield DECODER, whole, calls


def _name(recipe: Recipe, compile: bool, task: Task) -> str:
    parts = [] if recipe.label == "none" else [recipe.label]
    if W8A8 in recipe.overrides.values():
        parts.append(LABEL)
    parts = [*(parts or ["unquantized"]), label_of(decoders_of(recipe, task.reference))]
    return ", ".join(filter(None, parts)) + ", compiled" * compile


def _timed(task: Task, run: ModelRun, samples: Sequence[Sample], name: str, steps: int) -> TimedPoint:
    point, timings = task.score(run, samples)[0], task.timings(run, samples)
    seconds = statistics.median(facts.seconds for facts in timings)
    offloaded = any(facts.offload != "none" for facts in timings)
    return TimedPoint(name=name, computed_steps=steps, seconds=seconds, offloaded=offloaded, **dict(point))


def _with_fewer_steps(search: SpeedSearch, calls: int) -> ModelRun | None:
    """The reference, asked for as many steps as the step cache computes."""
    run = search.run(Recipe(method="none"), search.compile)
    sampling = run.conditions.sampling
    if calls >= search.options.steps or {"sigmas", "timesteps"} & sampling.arguments.keys():
        return None
    fewer = replace(sampling, arguments={**sampling.arguments, "num_inference_steps": calls})
    return run.under(sampling=fewer)


def _tried(search: SpeedSearch, reference_seconds: float) -> Iterator[TimedPoint]:
    """Eager, on the search's samples, with times scaled to the reference's on the confirmation's."""
    task, samples = search.task, search.task.searched[:TIMED_SAMPLES]

    def seconds(run: ModelRun) -> float:
        return min(facts.seconds for facts in task.timings(run, samples))

    scale = reference_seconds / seconds(task.reference)
    for choice, (point, _) in search.scored.items():
        name = _name(choice.recipe, False, task)
        if choice.raised:
            name += f", {len(choice.raised)} layers changed"
        if choice.is_searched:
            name += ", searched steps"
        steps, own = choice.calls, seconds(search.run(choice.whole_recipe))
        yield TimedPoint(name=name, computed_steps=steps, seconds=scale * own, **dict(point))


def _notes(speed: Speed, confirmed: Point, compile: bool, reference: ModelRun) -> Iterator[str]:
    if speed.slower:
        dropped = ", ".join(f"{name} ({ratio:.2f}× the speed)" for name, ratio in speed.slower.items())
        yield f"Dropped, for being no faster on this device: {dropped}."
    if speed.slower and not compile and reference.conditions.device.type != "cpu":
        yield "Quantized layers gain most in compiled blocks. If you will serve those, tune with --compile."
    if (fewer := speed.fewer_steps) and not fewer.failures and fewer.badness <= confirmed.badness:
        yield f"Simply taking {fewer.computed_steps} steps was at least as close as the step cache. Prefer that."
    if speed.speedup < 1:
        yield "The recipe is slower than the reference. The size limit or the starting recipe left nothing faster."
