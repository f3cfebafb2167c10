"""Find the fastest recipe that meets the gates.

Skipping steps gives the most, so it goes first, on unquantized weights. Each method and each other speed-up is then
timed with those steps, and only those that prove faster are scored. If one of them needs more computed steps to stay
within the budget, its most sensitive layers are promoted, which may be the cheaper cure.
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
from dqc.tools.tune.speed_options import Keys, SpeedOptions
from dqc.tools.tune.task import Task, changed_layers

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
        if any(choice.key == failed.key and choice.calls <= failed.calls for failed in self.failed):
            return False
        if _changes_nothing(self.recipe(choice)):
            return True
        is_affordable = choice in self.scored or len(self.scored) < MOST_RECIPES
        return is_affordable and self.task.judge.meets(self.score(choice), margin)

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
            search = self.task.ranked(choice.recipe)
            total = sum(level.sensitivity for level in search.lowest_levels.values())
            removed = list(itertools.accumulate(m.before.sensitivity - m.after.sensitivity for m in search.path))
            lengths = {min(sum(part < share * total for part in removed) + 1, len(removed)) for share in PROMOTIONS}
            ordered = [*sorted(lengths), len(removed)]
            self._rankings[choice.key] = [Choice(search.recipe(n), 0, changed_layers(search, n)) for n in ordered]
        found = self._rankings.get(choice.key, [])
        return [promoted.at(choice.calls) for promoted in (found if is_last_hope else found[:-1])]


def _changes_nothing(recipe: Recipe) -> bool:
    return recipe.method == "none" and not any(recipe.speedups.values())
