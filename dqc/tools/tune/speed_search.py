"""`--goal speed`: find the fastest recipe that meets the gates, confirm it, and say where its speed comes from.

Skipping steps gives the most, so it goes first, on unquantized weights. Each method and each other speed-up is then
timed with those steps, and only those that prove faster are scored. If one of them needs more computed steps to stay
within the budget, its most sensitive layers are promoted, which may be the cheaper cure.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dqc.generation.sampling import Sample
from dqc.planning.recipe import Recipe
from dqc.speedups import SPEEDUPS
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.schema import COMPILING, WEIGHTS, Point, RaisedLayer, Speed, Stage, TimedPoint
from dqc.tools.tune.search import MOST_RECIPES, Search
from dqc.tools.tune.speed_options import Keys, SpeedOptions
from dqc.tools.tune.task import MARGINS, Outcome, Scored, Task

# Whatever adds error must cut the time to this share, so that noise in the timing does not decide.
CLEAR_WIN = 0.95
TIMED_SAMPLES = 3
# The shares of a method's error that promoting layers is made to remove.
PROMOTIONS = (0.5, 0.85, 0.97)


@dataclass(frozen=True)
class Choice:
    """A recipe that skips no steps, and how many of them are to be computed."""

    recipe: Recipe = field(compare=False)
    calls: int
    raised: list[RaisedLayer] = field(default_factory=list, compare=False)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self.recipe.to_dict()))

    def at(self, calls: int) -> Choice:
        return replace(self, calls=calls)

    def with_keys(self, keys: Keys) -> Choice:
        return replace(self, recipe=self.recipe.with_keys(**keys))


@dataclass
class SpeedSearch:
    task: Task
    options: SpeedOptions
    compile: bool
    scored: dict[Choice, Scored] = field(default_factory=dict)
    timed: dict[Choice, float] = field(default_factory=dict)
    # What was timed and dropped, with its time over that of the same recipe without it.
    slower: dict[str, float] = field(default_factory=dict)
    # Those that failed a confirmation. Fewer steps would do no better.
    failed: list[Choice] = field(default_factory=list)
    # The one recipe whose layers were ranked, and its versions with ever more of them promoted.
    _rankings: dict[str, list[Choice]] = field(default_factory=dict)

    def fastest(self, margin: float) -> Choice | None:
        """None if nothing that fits meets the gates by `margin` standard errors."""
        exact = Choice(self.options.plain, max(self.options.schedules))
        cached = self._fewest_steps(exact.at(min(self.options.schedules)), exact.calls, margin) or exact
        best = None
        if self.options.plain_fits and self._meets(cached, margin):
            best = cached if cached == exact or self.seconds(cached) < CLEAR_WIN * self.seconds(exact) else exact
        waiting, may_promote = list(self._contenders(cached)), True
        while waiting:
            contender = waiting.pop(0)
            gain = CLEAR_WIN * self.seconds(best) / self.seconds(contender) if best else math.inf
            if gain <= 1:
                continue
            # With more steps than these, it would lose however close it came.
            found = self._fewest_steps(contender, gain * cached.calls + 1, margin)
            if found and (best is None or self.seconds(found) < CLEAR_WIN * self.seconds(best)):
                best = found
            if found != contender and may_promote and contender.recipe.method != "none":
                waiting[:0], may_promote = self._promoted(contender, is_last_hope=best is None), False
        return best

    def recipe(self, choice: Choice) -> Recipe:
        return choice.recipe.with_keys(**self.options.schedules[choice.calls])

    def run(self, recipe: Recipe, compile: bool = False) -> ModelRun:
        reference = self.task.reference
        run = reference if _changes_nothing(recipe) else reference.prepare_recipe(recipe, recipe.label)
        return run.under(compile=True) if compile else run

    def seconds(self, choice: Choice) -> float:
        if choice not in self.timed:
            run = self.run(self.recipe(choice), self.compile)
            timings = self.task.timings(run, self.task.searched[:TIMED_SAMPLES])
            self.timed[choice] = min(facts.seconds for facts in timings)
        return self.timed[choice]

    def score(self, choice: Choice) -> Scored:
        """Always eager: compiling moves a picture far less than any of this, and the confirmation covers it."""
        if choice not in self.scored:
            run = self.run(self.recipe(choice))
            self.scored[choice] = self.task.score(run, self.task.searched, len(choice.raised))
        return self.scored[choice]

    def _meets(self, choice: Choice, margin: float) -> bool:
        if any(choice.key == failed.key and choice.calls <= failed.calls for failed in self.failed):
            return False
        if _changes_nothing(self.recipe(choice)):
            return True
        is_affordable = choice in self.scored or len(self.scored) < MOST_RECIPES
        return is_affordable and self.task.meets(self.score(choice), margin)

    def _fewest_steps(self, choice: Choice, most: float, margin: float) -> Choice | None:
        """By bisection, from the choice's own steps to `most`. The error falls as a power of the steps."""
        counts = [calls for calls in self.options.schedules if choice.calls <= calls <= most]
        is_fewest = choice.calls == min(self.options.schedules)
        if not is_fewest and self._meets(choice, margin):
            return choice
        if not self._meets(choice.at(counts[-1]), margin):
            return None
        failing, meeting = choice.calls - is_fewest, counts[-1]
        while between := [calls for calls in counts if failing < calls < meeting]:
            _, middle = min((abs(calls - math.sqrt(failing * meeting)), calls) for calls in between)
            failing, meeting = (failing, middle) if self._meets(choice.at(middle), margin) else (middle, meeting)
        return choice.at(meeting)

    def _contenders(self, plain: Choice) -> Iterator[Choice]:
        """Combinations of the weights and the speed-ups that are each faster alone, the most promising first."""

        def ratio(choice: Choice) -> float:
            return self.seconds(choice) / self.seconds(plain)

        def is_faster(choice: Choice) -> bool:
            if ratio(choice) >= CLEAR_WIN:
                self.slower[choice.recipe.label] = ratio(choice)
            return ratio(choice) < CLEAR_WIN

        weights = [Choice(recipe, plain.calls) for recipe in self.options.weights]
        if self.options.plain_fits:
            weights = [plain, *filter(is_faster, weights)]
        expected = [(choice, ratio(choice)) for choice in weights]
        for settings in self.options.alternatives:
            gains = [(keys, ratio(alone)) for keys in settings if is_faster(alone := plain.with_keys(keys))]
            expected += [(choice.with_keys(keys), time * gain) for choice, time in expected for keys, gain in gains]
        return (choice for choice, _ in sorted(expected, key=lambda pair: pair[1]) if choice != plain)

    def _promoted(self, choice: Choice, is_last_hope: bool) -> list[Choice]:
        """Ranking takes a backward pass, so it is done for one recipe only."""
        if not self._rankings:
            search = Search.ranked(self.task, choice.recipe)
            total = sum(level.sensitivity for level in search.lowest_levels.values())
            removed = list(itertools.accumulate(m.before.sensitivity - m.after.sensitivity for m in search.path))
            lengths = {min(sum(part < share * total for part in removed) + 1, len(removed)) for share in PROMOTIONS}
            ordered = [*sorted(lengths), len(removed)]
            self._rankings[choice.key] = [Choice(search.recipe(n), 0, search.changed_layers(n)) for n in ordered]
        found = self._rankings.get(choice.key, [])
        return [promoted.at(choice.calls) for promoted in (found if is_last_hope else found[:-1])]


def _changes_nothing(recipe: Recipe) -> bool:
    return recipe.method == "none" and not any(recipe.speedups.values())


def tune_for_speed(task: Task, options: SpeedOptions, compile: bool) -> Outcome:
    search = SpeedSearch(task, options, compile)
    for tries, (margin, samples) in enumerate(zip(MARGINS, task.unseen, strict=True), 1):  # noqa: B007
        found = search.fastest(margin)
        choice = found or _closest(search)
        run = search.run(recipe := search.recipe(choice), compile)
        confirmed = task.score(run, samples, len(choice.raised))[0]
        if not confirmed.failures or found is None:
            break
        search.failed.append(choice)

    reference, calls = task.reference, choice.calls
    exact = _timed(task, reference, samples, "reference", options.steps)
    stages = [
        Stage(cause=cause, **dict(_timed(task, search.run(own, compile), samples, _name(own, compile), steps)))
        for cause, own, steps in _stages(recipe, compile, options.steps, calls)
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
    notes = [*options.notes, *_notes(speed, confirmed, compile, reference)]
    return Outcome(recipe, run, tries, confirmed, exact.point(), frontier, choice.raised, [], notes, speed)


def _closest(search: SpeedSearch) -> Choice:
    """For when nothing meets the budget."""
    options, limit = search.options, search.task.max_bytes
    search.score(Choice(options.plain if options.plain_fits else options.weights[0], max(options.schedules)))
    fitting = {one: point for one, (point, _) in search.scored.items() if limit is None or point.weight_bytes <= limit}
    return min(fitting, key=lambda one: fitting[one].badness)


def _stages(recipe: Recipe, compile: bool, steps: int, calls: int) -> Iterator[tuple[str, Recipe, int]]:
    """From the reference to the recipe, adding one thing at a time, and skipping steps first."""
    so_far = Recipe(method="none")
    if compile:
        yield COMPILING, so_far, steps
    settings = {key: setting for key, setting in recipe.speedups.items() if setting}
    keys = sorted(settings, key=lambda key: not SPEEDUPS[key].skips_steps)
    for key in keys:
        so_far = so_far.with_keys(ignore=recipe.ignore, **{key: settings[key]})
        yield key, recipe if (key, recipe.method) == (keys[-1], "none") else so_far, calls
    if recipe.method != "none":
        yield WEIGHTS, recipe, calls


def _name(recipe: Recipe, compile: bool) -> str:
    return ("unquantized" if recipe.label == "none" else recipe.label) + ", compiled" * compile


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
        name = _name(choice.recipe, False) + f", {len(choice.raised)} layers changed" * bool(choice.raised)
        steps, own = choice.calls, seconds(search.run(search.recipe(choice)))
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
