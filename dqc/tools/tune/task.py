"""What either goal of `tune` is given, how it scores and times a recipe, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dqc.errors import DqcError
from dqc.generation.sampling import Sample
from dqc.planning.recipe import Recipe
from dqc.tools.metrics.scores import Gates, PairScore, Scores, faults
from dqc.tools.metrics.scoring import Scorer, fault_of
from dqc.tools.ranks import Ranks
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.runs.store import Facts
from dqc.tools.tune.schema import Point, RaisedLayer, Speed

# In standard errors: how clearly the search must meet the budget, at first and after each failed confirmation.
MARGINS = (1.5, 3.0, 4.5)
# Each set of samples has seeds of its own, none of which `compare` or calibration uses.
SEED_STRIDE = 1 << 24
# A recipe's scores, and those of each of its samples.
Scored = tuple[Point, list[PairScore]]


@dataclass(frozen=True)
class Task:
    reference: ModelRun
    gates: Gates
    scorer: Scorer
    # They share the samples, and all get every result, so that all decide alike.
    ranks: Ranks
    searched: Sequence[Sample]
    # A set for each confirmation.
    unseen: Sequence[Sequence[Sample]]
    max_bytes: int | None
    fused: bool

    def score(self, run: ModelRun, samples: Sequence[Sample], promoted: int = 0) -> Scored:
        share = self.ranks.share(samples)
        self.reference.run(share)
        run.run(share)
        scores = {}
        for sample in share:
            expected, actual = self.reference.served(sample).output(), run.served(sample).output()
            if fault := fault_of(expected, expected):
                raise DqcError(f"The unquantized model's own output is {fault}. Check --dtype, and the sampling flags.")
            scores[sample.index] = self.scorer.score(run.model.name, expected, actual)
        merged = {index: score for found in self.ranks.everyones(scores) for index, score in found.items()}
        pairs = [merged[sample.index] for sample in samples]
        summary = Scores.of_pairs(pairs, [sample.prompt for sample in samples])
        for metric in self.gates.limits:
            if summary.of(metric) is None:
                raise DqcError(f"{metric.title} applies to none of this model's outputs. Leave {metric.flag} out.")
        gates = self.gates.with_defaults(summary)
        failures = [*faults(pairs), *gates.missed(pairs)]
        facts: dict[str, Any] = {"weight_bytes": run.plan.bytes, "raised_layers": promoted, "samples": len(samples)}
        return Point(failures=failures, over_limit=gates.count_over(pairs), **facts, **dict(summary)), pairs

    def meets(self, scored: Scored, margin: float) -> bool:
        """Whether the gates are met by `margin` standard errors."""
        point, pairs = scored
        return not point.failures and not self.gates.with_defaults(point).is_close_call(pairs, margin)

    def timings(self, run: ModelRun, samples: Sequence[Sample]) -> list[Facts]:
        run.run(share := self.ranks.share(samples))
        shares = self.ranks.everyones([run.served(sample).facts() for sample in share])
        return [facts for found in shares for facts in found]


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
