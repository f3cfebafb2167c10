"""Find the fastest recipe that meets the gates.

Skipping steps gives the most, so it goes first, on unquantized weights: evenly, and then with a searched schedule. Each
method and each other speed-up is then timed with those steps, and only those that prove faster are scored. If one of
them needs more computed steps to stay within the budget, its most sensitive layers are promoted, which may be the
cheaper cure. A UNet's convolutions, and then the decoder, get what is left of the budget.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dqc.errors import DqcError
from dqc.generation.stages import Stage
from dqc.planning.recipe import Recipe
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.convolutions import LABEL, Convolutions
from dqc.tools.tune.decoders import Decoders, changes_something, label_of
from dqc.tools.tune.retiming import SHORT_SECONDS, seconds_in_turns
from dqc.tools.tune.schedule_trials import ScheduleTrials
from dqc.tools.tune.schema import RaisedLayer
from dqc.tools.tune.search import MOST_RECIPES, Search
from dqc.tools.tune.speed_options import Keys, SpeedOptions
from dqc.tools.tune.task import Scored, Task

# Whatever adds error must cut the time to this share, so that noise in the timing does not decide.
CLEAR_WIN = 0.95
# A ratio of times under this is a win, however the machine's speed has drifted.
BEYOND_DRIFT = 0.65
TIMED_SAMPLES = 3
# The shares of a method's error that promoting layers is made to remove.
PROMOTIONS = (0.5, 0.85, 0.97)
# What searching a schedule may cost, in the denoiser's calls for one picture; and how much of that is kept back, at
# most, for scoring the winner on all of the search's samples.
SEARCH_PICTURES, SCORING_PICTURES = 12, 4
# Of the number of W8A8 convolutions, which is then known to a sixteenth of them all.
HALVINGS = 4


@dataclass(frozen=True)
class Choice:
    """A recipe that skips no steps, and a schedule that computes `calls` of them."""

    recipe: Recipe = field(compare=False)
    raised: list[RaisedLayer] = field(default_factory=list, compare=False)
    calls: int = 0
    schedule: Keys = field(default_factory=dict, compare=False)
    is_searched: bool = False
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", repr(self.recipe.to_dict()))

    @property
    def whole_recipe(self) -> Recipe:
        return self.recipe.with_keys(**self.schedule)

    def with_keys(self, keys: Keys) -> Choice:
        return replace(self, recipe=self.recipe.with_keys(**keys))


@dataclass
class SpeedSearch:
    task: Task
    options: SpeedOptions
    compile: bool
    decoders: list[Decoders]
    convolutions: Convolutions | None
    scored: dict[Choice, Scored] = field(default_factory=dict)
    timed: dict[Choice, float] = field(default_factory=dict)
    # What was timed and dropped, with its time over that of the same recipe without it.
    slower: dict[str, float] = field(default_factory=dict)
    # Those that failed a confirmation. Fewer steps would do no better.
    failed: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # How many steps are computed -> a searched schedule that met the gates. None before the one search.
    _searched: dict[int, Keys] | None = None
    _ratios: dict[tuple[Choice, Choice], float] = field(default_factory=dict)
    # The one recipe whose layers were ranked, and its versions with ever more of them promoted.
    _rankings: dict[str, list[Choice]] = field(default_factory=dict)

    def fastest(self, margin: float) -> Choice | None:
        """None if nothing that fits meets the gates by `margin` standard errors."""
        exact = self.at(Choice(self.options.plain), max(self.options.schedules))
        cached = self._fewest_steps(self.at(exact, min(self.options.schedules)), exact.calls, margin) or exact
        if self._searched is None:
            cached = self._with_searched_steps(cached, margin)
        best = None
        if self.options.plain_fits and self._meets(cached, margin):
            best = cached if cached == exact or self.time_ratio(cached, exact) < CLEAR_WIN else exact
        waiting, may_promote = list(self._contenders(cached)), True
        while waiting:
            contender = waiting.pop(0)
            if not self._can_be_planned(contender):
                continue
            gain = CLEAR_WIN * self.seconds(best) / self.seconds(contender) if best else math.inf
            if gain <= 1:
                continue
            # With more steps than these, it would lose however close it came.
            found = self._fewest_steps(contender, gain * cached.calls + 1, margin)
            if found and (best is None or self.time_ratio(found, best) < CLEAR_WIN):
                best = found
            if found != contender and may_promote and contender.recipe.method != "none":
                waiting[:0], may_promote = self._promoted(contender, is_last_hope=best is None), False
        return best and self._with_decoder(self._with_convolutions(best, margin), margin)

    def at(self, choice: Choice, calls: int) -> Choice:
        """With the best schedule that is known for so many computed steps."""
        searched = (self._searched or {}).get(calls)
        schedule = searched or self.options.schedules[calls]
        return replace(choice, calls=calls, schedule=schedule, is_searched=searched is not None)

    def run(self, recipe: Recipe, compile: bool = False) -> ModelRun:
        reference = self.task.reference
        run = reference.prepare_recipe(recipe, recipe.label) if changes_something(recipe) else reference
        return run.under(compile=True) if compile else run

    def seconds(self, choice: Choice) -> float:
        if choice not in self.timed:
            run = self.run(choice.whole_recipe, self.compile)
            timings = self.task.timings(run, self.task.searched[:TIMED_SAMPLES])
            self.timed[choice] = min(facts.seconds for facts in timings)
        return self.timed[choice]

    def time_ratio(self, choice: Choice, other: Choice) -> float:
        """A narrow win on short samples may be the machine's drift, so the two are then timed in turns."""
        if (choice, other) not in self._ratios:
            ratio = self.seconds(choice) / self.seconds(other)
            if BEYOND_DRIFT < ratio < CLEAR_WIN and self.seconds(other) < SHORT_SECONDS:
                runs = [self.run(side.whole_recipe, self.compile) for side in (other, choice)]
                before, after = seconds_in_turns(self.task, runs, self.task.searched)
                ratio = after / before
            self._ratios[choice, other] = ratio
        return self._ratios[choice, other]

    def score(self, choice: Choice) -> Scored:
        """Always eager: compiling moves a picture far less than any of this, and the confirmation covers it."""
        if choice not in self.scored:
            run = self.run(choice.whole_recipe)
            self.scored[choice] = self.task.score(run, self.task.searched, len(choice.raised))
        return self.scored[choice]

    def _meets(self, choice: Choice, margin: float) -> bool:
        if self._has_failed(choice):
            return False
        if not changes_something(choice.whole_recipe):
            return True
        is_affordable = choice in self.scored or len(self.scored) < MOST_RECIPES
        return is_affordable and self.task.meets(self.score(choice), margin)

    def _is_faster(self, choice: Choice, other: Choice, label: str) -> bool:
        """One that is not is listed under `label`, for the report."""
        if (ratio := self.time_ratio(choice, other)) >= CLEAR_WIN:
            self.slower[label] = ratio
        return ratio < CLEAR_WIN

    def _has_failed(self, choice: Choice) -> bool:
        return any(choice.key == failed.key and choice.calls <= failed.calls for failed in self.failed)

    def _with_convolutions(self, best: Choice, margin: float) -> Choice:
        """As many in W8A8 as meet the gates, the least sensitive first. They are ranked only if all are faster."""
        if not (convolutions := self.convolutions) or not (names := convolutions.free_in(best.recipe)):
            return best

        def with_first(count: int) -> Choice:
            return replace(best, recipe=convolutions.added_to(best.recipe, names[:count]))

        def is_within_budget(choice: Choice) -> bool:
            if self._has_failed(choice):
                return False
            scored = self.score(choice)
            return self.task.meets(scored, margin) and scored[0].weight_bytes <= (self.task.max_bytes or math.inf)

        if not self._is_faster(whole := with_first(len(names)), best, LABEL):
            return best
        if is_within_budget(whole):
            return whole
        names.sort(key=convolutions.sensitivities.__getitem__)
        meeting, failing = 0, len(names)
        for _ in range(HALVINGS):
            if (middle := (meeting + failing) // 2) > meeting:
                meeting, failing = (middle, failing) if is_within_budget(with_first(middle)) else (meeting, middle)
        return with_first(meeting) if meeting and self._is_faster(with_first(meeting), best, LABEL) else best

    def _with_decoder(self, best: Choice, margin: float) -> Choice:
        """The first that is faster and meets the gates. None is tried where decoding is too short to matter."""
        timings = self.task.timings(self.run(best.whole_recipe, self.compile), self.task.searched[:TIMED_SAMPLES])
        if all(
            facts.stage_seconds.get(Stage.DECODER, facts.seconds) < (1 - CLEAR_WIN) * facts.seconds for facts in timings
        ):
            return best
        for decoders in self.decoders:
            recipe = best.recipe.model_copy(update={"components": best.recipe.components | decoders})
            if (choice := replace(best, recipe=recipe)) == best or self._has_failed(choice):
                continue
            if self._is_faster(choice, best, label_of(decoders)) and self.task.meets(self.score(choice), margin):
                return choice
        return best

    def _fewest_steps(self, choice: Choice, most: float, margin: float) -> Choice | None:
        """By bisection, from the choice's own steps to `most`. The error falls as a power of the steps."""
        counts = [calls for calls in self.options.schedules if choice.calls <= calls <= most]
        is_fewest = choice.calls == min(self.options.schedules)
        if not is_fewest and self._meets(choice, margin):
            return choice
        if not self._meets(self.at(choice, counts[-1]), margin):
            return None
        failing, meeting = choice.calls - is_fewest, counts[-1]
        while between := [calls for calls in counts if failing < calls < meeting]:
            _, middle = min((abs(calls - math.sqrt(failing * meeting)), calls) for calls in between)
            failing, meeting = (failing, middle) if self._meets(self.at(choice, middle), margin) else (middle, meeting)
        return self.at(choice, meeting)

    def _with_searched_steps(self, even: Choice, margin: float) -> Choice:
        """Search at the count that just missed the gates, and go on down for as long as that schedule meets them."""
        self._searched, best, steps = {}, even, self.options.steps
        if even.calls - 1 not in self.options.schedules:
            return even
        missed, samples = self.at(even, even.calls - 1), len(self.task.searched)
        budget, kept_back = SEARCH_PICTURES * steps, min(samples * missed.calls, SCORING_PICTURES * steps)
        trials = ScheduleTrials(
            self.task, self.run(missed.whole_recipe), missed.schedule, missed.calls, budget - kept_back
        )
        schedules, spent = trials.best(), trials.spent
        for calls, schedule in zip(itertools.count(missed.calls, -1), schedules):
            if best is not even and spent + samples * calls > budget:
                break
            spent += samples * calls
            searched = replace(even, calls=calls, schedule=schedule, is_searched=True)
            if not self._meets(searched, margin):
                break
            self._searched[calls], best = schedule, searched
        gain = "none needed fewer" if best is even else f"the best needed {best.calls}"
        self.notes.append(
            f"Evenly spaced, {even.calls} computed steps met the budget. "
            f"Searching other schedules took the calls of {spent / steps:.1f} pictures, and {gain}."
        )
        return best

    def _can_be_planned(self, choice: Choice) -> bool:
        """Two speed-ups that each work may not work together."""
        try:
            self.task.reference.draft_plan(choice.whole_recipe)
        except DqcError as error:
            if (note := f"{choice.recipe.label} was not tried. {error}") not in self.notes:
                self.notes.append(note)
            return False
        return True

    def _contenders(self, plain: Choice) -> Iterator[Choice]:
        """Combinations of the weights and the speed-ups that are each faster alone, the most promising first."""

        def ratio(choice: Choice) -> float:
            return self.time_ratio(choice, plain)

        def is_faster(choice: Choice) -> bool:
            return self._is_faster(choice, plain, choice.recipe.label)

        weights = [replace(plain, recipe=recipe) for recipe in self.options.weights]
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
            self._rankings[choice.key] = [Choice(search.recipe(n), search.changed_layers(n)) for n in ordered]
        found = self._rankings.get(choice.key, [])
        return [self.at(promoted, choice.calls) for promoted in (found if is_last_hope else found[:-1])]
