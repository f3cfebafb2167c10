"""`--goal speed`: confirm the fastest recipe on unseen samples, and say where its speed and its error come from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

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
from dqc.tools.tune.retiming import seconds_of
from dqc.tools.tune.schema import COMPILING, DECODER, WEIGHTS, Point, Speed, Stage, TimedPoint
from dqc.tools.tune.speed_options import SpeedOptions
from dqc.tools.tune.speed_search import TIMED_SAMPLES, Choice, SpeedSearch
from dqc.tools.tune.task import MARGINS, Outcome, Task


class _Row(NamedTuple):
    run: ModelRun
    name: str
    computed_steps: int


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

    speed = _speed(search, choice, samples)
    frontier = [point for point, _ in search.scored.values()]
    notes = [*options.notes, *search.notes, *_notes(speed, confirmed, compile, task.reference)]
    return Outcome(recipe, run, tries, confirmed, speed.reference.point(), frontier, choice.raised, [], notes, speed)


def _speed(search: SpeedSearch, choice: Choice, samples: Sequence[Sample]) -> Speed:
    task, compile, recipe, calls = search.task, search.compile, choice.whole_recipe, choice.calls
    steps = search.options.steps
    parts = list(_stages(recipe, decoders_of(recipe, task.reference), compile, steps, calls))
    rows = [_Row(task.reference, "reference", steps)]
    rows += [_Row(search.run(part, compile), _name(part, compile, task), computed) for _, part, computed in parts]
    if fewer := _with_fewer_steps(search, calls):
        rows.append(_Row(fewer, f"{calls} steps", calls))
    exact, *others = _timed(task, rows, samples)
    return Speed(
        reference=exact,
        stages=[Stage(cause=cause, **dict(point)) for (cause, _, _), point in zip(parts, others, strict=False)],
        fewer_steps=others[-1] if fewer else None,
        tried=list(_tried(search, exact.seconds)),
        slower={label: 1 / ratio for label, ratio in search.slower.items()},
    )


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


def _timed(task: Task, rows: Sequence[_Row], samples: Sequence[Sample]) -> Iterator[TimedPoint]:
    for (run, name, steps), seconds in zip(rows, seconds_of(task, [row.run for row in rows], samples), strict=True):
        point = task.score(run, samples)[0]
        offloaded = any(facts.offload != "none" for facts in task.timings(run, samples))
        yield TimedPoint(name=name, computed_steps=steps, seconds=seconds, offloaded=offloaded, **dict(point))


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
