"""What either goal of `tune` is given, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dqc.generation.sampling import Sample
from dqc.planning.recipe import Recipe
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.tune.judge import Judge
from dqc.tools.tune.schema import Point, RaisedLayer, Speed
from dqc.tools.tune.search import Search

# In standard errors: how clearly the search must meet the budget, at first and after each failed confirmation.
MARGINS = (1.5, 3.0, 4.5)
# Each set of samples has seeds of its own, none of which `compare` or calibration uses.
SEED_STRIDE = 1 << 24


@dataclass(frozen=True)
class Task:
    judge: Judge
    searched: Sequence[Sample]
    # A set for each confirmation.
    unseen: Sequence[Sequence[Sample]]
    max_bytes: int | None
    fused: bool

    def ranked(self, base: Recipe) -> Search:
        """A search over the layers of `base`, with those already ranked."""
        judge = self.judge
        search = Search(judge.reference, base, judge.gates, judge.scorer, judge.ranks, self.searched)
        search.rank_layers(math.inf if self.max_bytes is None else self.max_bytes, self.fused)
        return search


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    # The run that `confirmed` scores, and how many confirmations it took to get there.
    run: ModelRun
    tries: int
    confirmed: Point
    base: Point
    frontier: list[Point]
    raised: list[RaisedLayer]
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    speed: Speed | None = None


def sets_of_samples(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    """The search's samples, then those of each confirmation. The search gets every second prompt."""
    prompts = list(dict.fromkeys((sample.prompt, sample.arguments_key) for sample in samples))
    halves = set(prompts[0::2]), set(prompts[1::2] or prompts)
    for number in range(1 + len(MARGINS)):
        own = (sample for sample in samples if (sample.prompt, sample.arguments_key) in halves[number > 0])
        yield [replace(s, index=index, seed=SEED_STRIDE * (number + 1) + index) for index, s in enumerate(own)]


def changed_layers(search: Search, length: int) -> list[RaisedLayer]:
    total = sum(level.sensitivity for level in search.base_levels.values()) or 1
    return [
        RaisedLayer(
            name=change.name,
            before=change.before.rows[0].label,
            after=change.after.rows[0].label,
            added_bytes=change.bytes,
            share_before=change.before.sensitivity / total,
            share_after=change.after.sensitivity / total,
        )
        for change in search.changes(length)
    ]
