"""Find the fastest recipe that meets the gates.

The step cache gives the most, so it goes first, on unquantized weights. Each method and attention mode is then timed
with that cache, and only those that prove faster are scored. If one of them needs more computed steps to stay within
the budget, its most sensitive layers are promoted, which may be the cheaper cure.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dqc.planning.recipe import Recipe
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.tune.judge import Scored
from dqc.tools.tune.ranking import candidate_run
from dqc.tools.tune.schema import RaisedLayer
from dqc.tools.tune.search import MOST_RECIPES
from dqc.tools.tune.speed_options import SpeedOptions
from dqc.tools.tune.task import Task, changed_layers

# Whatever adds error must cut the time to this share, so that noise in the timing does not decide.
CLEAR_WIN = 0.95
TIMED_SAMPLES = 3
# The shares of a method's error that promoting layers is made to remove.
PROMOTIONS = (0.5, 0.85, 0.97)


@dataclass(frozen=True)
class Choice:
    """Weights and attention, and the place of a step cache among the options' schedules."""

    recipe: Recipe = field(compare=False)
    place: int
    raised: list[RaisedLayer] = field(default_factory=list, compare=False)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self.recipe.to_dict()))

    def at(self, place: int) -> Choice:
        return replace(self, place=place)

    def with_attention(self, mode: str) -> Choice:
        return self if mode == "none" else replace(self, recipe=self.recipe.model_copy(update={"attention": mode}))


@dataclass
class SpeedSearch:
    task: Task
    options: SpeedOptions
    compile: bool
    scored: dict[Choice, Scored] = field(default_factory=dict)
    timed: dict[Choice, float] = field(default_factory=dict)
    # What was timed and dropped, with its time over that of the same recipe without it.
    slower: dict[Choice, float] = field(default_factory=dict)
    # Those that failed a confirmation. Fewer steps would do no better.
    failed: list[Choice] = field(default_factory=list)
    # The one recipe whose layers were ranked, and its versions with ever more of them promoted.
    _rankings: dict[str, list[Choice]] = field(default_factory=dict)

    def fastest(self, margin: float) -> Choice | None:
        """None if nothing that fits meets the gates by `margin` standard errors."""
        exact = Choice(self.options.plain, len(self.options.schedules) - 1)
        cached = self._fewest_steps(exact.at(0), exact.place, margin) or exact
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
            most = gain * self.options.calls(cached.place) + 1
            last = max(place for place in range(exact.place + 1) if self.options.calls(place) <= most)
            found = self._fewest_steps(contender, last, margin)
            if found and (best is None or self.seconds(found) < CLEAR_WIN * self.seconds(best)):
                best = found
            if found != contender and may_promote and contender.recipe.method != "none":
                waiting[:0], may_promote = self._promoted(contender, is_last_hope=best is None), False
        return best

    def recipe(self, choice: Choice) -> Recipe:
        schedule = self.options.schedules[choice.place]
        return choice.recipe.model_copy(update={"step_cache": schedule}) if schedule else choice.recipe

    def run(self, recipe: Recipe, compile: bool = False) -> ModelRun:
        reference = self.task.judge.reference
        run = reference if _changes_nothing(recipe) else candidate_run(reference, recipe, recipe.label)
        return replace(run, conditions=replace(run.conditions, compile=True)) if compile else run

    def seconds(self, choice: Choice) -> float:
        if choice not in self.timed:
            run = self.run(self.recipe(choice), self.compile)
            timings = self.task.judge.timings(run, self.task.searched[:TIMED_SAMPLES])
            self.timed[choice] = min(facts.seconds for facts in timings)
        return self.timed[choice]

    def score(self, choice: Choice) -> Scored:
        """Always eager: compiling moves a picture far less than any of this, and the confirmation covers it."""
        if choice not in self.scored:
            run = self.run(self.recipe(choice))
            self.scored[choice] = self.task.judge.score(run, self.task.searched, len(choice.raised))
        return self.scored[choice]

    def _meets(self, choice: Choice, margin: float) -> bool:
        if any(choice.key == failed.key and choice.place <= failed.place for failed in self.failed):
            return False
        if _changes_nothing(self.recipe(choice)):
            return True
        is_affordable = choice in self.scored or len(self.scored) < MOST_RECIPES
        return is_affordable and self.task.judge.meets(self.score(choice), margin)

    def _fewest_steps(self, choice: Choice, last: int, margin: float) -> Choice | None:
        """By bisection, from the choice's own place to `last`. The error falls as a power of the steps."""
        if choice.place > 0 and self._meets(choice, margin):
            return choice
        if not self._meets(choice.at(last), margin):
            return None
        low, high = choice.place - (choice.place == 0), last
        while high - low > 1:
            middle = min(max(round(math.sqrt((low + 2) * (high + 2))) - 2, low + 1), high - 1)
            low, high = (low, middle) if self._meets(choice.at(middle), margin) else (middle, high)
        return choice.at(high)

    def _contenders(self, plain: Choice) -> Iterator[Choice]:
        """Combinations of the weights and the attention that are each faster alone, the most promising first."""

        def if_faster(choice: Choice, is_needed: bool = False) -> list[tuple[Choice, float]]:
            if (ratio := self.seconds(choice) / self.seconds(plain)) < CLEAR_WIN or is_needed:
                return [(choice, ratio)]
            self.slower[choice.at(0)] = ratio
            return []

        weights, modes = [(plain, 1.0)] * self.options.plain_fits, [(plain, 1.0)]
        for recipe in self.options.weights:
            weights += if_faster(Choice(recipe, plain.place), is_needed=not self.options.plain_fits)
        for mode in self.options.attention:
            modes += if_faster(plain.with_attention(mode))
        for (own, _), (other, _) in sorted(itertools.product(weights, modes), key=lambda p: p[0][1] * p[1][1]):
            if (combined := own.with_attention(other.recipe.attention)) != plain:
                yield combined

    def _promoted(self, choice: Choice, is_last_hope: bool) -> list[Choice]:
        """Ranking takes a backward pass, so it is done for one recipe only."""
        if not self._rankings:
            search = self.task.ranked(choice.recipe)
            total = sum(level.sensitivity for level in search.lowest_levels.values())
            removed = list(itertools.accumulate(m.before.sensitivity - m.after.sensitivity for m in search.path))
            lengths = {min(sum(part < share * total for part in removed) + 1, len(removed)) for share in PROMOTIONS}
            ordered = [*sorted(lengths), len(removed)]
            self._rankings[choice.key] = [Choice(search.recipe(n), 0, changed_layers(search, n)) for n in ordered]
        found = self._rankings.get(choice.key, [])
        return [one.at(choice.place) for one in (found if is_last_hope else found[:-1])]


def _changes_nothing(recipe: Recipe) -> bool:
    return (recipe.method, recipe.attention, recipe.step_cache) == ("none", "none", None)
