"""Rank the layers, then find how far along that ranking the budget is met."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dqc.errors import DqcError
from dqc.generation.sampling import Sample
from dqc.models.components import Kind, named
from dqc.planning.recipe import Recipe
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.compare.scoring import Scorer
from dqc.tools.ranks import Ranks
from dqc.tools.report.schema import Gates
from dqc.tools.tune.judge import Judge, Scored
from dqc.tools.tune.levels import Move, PrecisionLevel, best_moves, tunable_rows
from dqc.tools.tune.patterns import short_overrides, with_components, with_overrides
from dqc.tools.tune.ranking import Ranking, candidate_run
from dqc.tools.tune.schema import Point

# Bisection stops when the recipes on either side differ by less than this share of the price of the tuned layers.
CLOSE_ENOUGH = 0.005
# ...or after this many recipes, whatever the model's depth.
MOST_RECIPES = 16


@dataclass
class Search:
    """A recipe is known by its length: how many moves of `path` it has made from every layer's cheapest level.

    That is the base recipe's own level, except that a trellis-coded method also has the narrower widths below it.
    """

    reference: ModelRun
    base: Recipe
    gates: Gates
    scorer: Scorer
    ranks: Ranks
    samples: Sequence[Sample]
    path: list[Move] = field(default_factory=list)
    # For each group of layers, by the name of its first: its level in the base recipe, and its cheapest.
    base_levels: dict[str, PrecisionLevel] = field(default_factory=dict)
    lowest_levels: dict[str, PrecisionLevel] = field(default_factory=dict)
    scored: dict[int, Scored] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._judge = Judge(self.reference, self.gates, self.scorer, self.ranks)
        self._base_run = candidate_run(self.reference, self.base, "the base recipe")
        if not tunable_rows(self._base_run.plan, self.base):
            raise DqcError("The recipe's top level quantizes no layer of a denoiser, so there is nothing to tune.")

    def rank_layers(self, max_bytes: float, fused: bool) -> None:
        ranking = Ranking(self.reference, self.base, self._base_run, self.ranks, self.samples)
        levels = {own[0].rows[0].full_name: own for own in ranking.levels(fused)}
        by_price = {name: sorted(own, key=lambda level: level.price) for name, own in levels.items()}
        self.base_levels = {name: own[0] for name, own in levels.items()}
        self.lowest_levels = {name: own[0] for name, own in by_price.items()}
        least_bytes = self._base_run.plan.bytes + sum(change.bytes for change in self.changes(0))
        self.path = best_moves(by_price, max_bytes - least_bytes)

    def changes(self, length: int) -> list[Move]:
        """From the base recipe's levels: the promotions in the order that they began, then the demotions."""
        reached = {move.layer: move.after for move in self.path[:length]}
        reached |= {name: level for name, level in self.lowest_levels.items() if name not in reached}
        moves = (Move(self.base_levels[name], level) for name, level in reached.items() if level.setting)
        return sorted(moves, key=lambda move: move.after.price < move.before.price)

    def recipe(self, length: int) -> Recipe:
        chosen = [(row, c.after.setting) for c in self.changes(length) for row in c.after.rows if c.after.setting]
        denoisers = named(self._base_run.plan.kinds, Kind.DENOISER)
        layers = {row.full_name: setting for row, setting in chosen if row.component in denoisers}
        encoders = {row.component: setting for row, setting in chosen if row.full_name not in layers}
        return with_components(with_overrides(self.base, short_overrides(self._base_run.plan, layers)), encoders)

    def shortest(self, least: int, margin: float) -> int:
        """From `least` on, the first length that meets the gates by `margin` standard errors, or else the last."""
        if self._meets(least, margin):
            return least
        low, high = least, len(self.path)
        prices = [0.0]
        for move in self.path:
            prices.append(prices[-1] + max(move.after.price - move.before.price, 1))
        enough = CLOSE_ENOUGH * sum(level.price for level in self.lowest_levels.values())
        while high - low > 1 and prices[high] - prices[low] > enough and len(self.scored) < MOST_RECIPES:
            # Few layers usually matter, so the halving is geometric.
            middle = min(max(round(math.sqrt((low + 1) * high)), low + 1), high - 1)
            low, high = (low, middle) if self._meets(middle, margin) else (middle, high)
        return high

    def point(self, length: int) -> Point:
        if length not in self.scored:
            self.scored[length] = self.score(length, self.samples)
        return self.scored[length][0]

    def score(self, length: int, samples: Sequence[Sample]) -> Scored:
        changes = self.changes(length)
        promoted = sum(len(change.after.rows) for change in changes if change.after.price >= change.before.price)
        name = f"with {sum(len(change.after.rows) for change in changes)} layers changed"
        return self._judge.score(candidate_run(self.reference, self.recipe(length), name), samples, promoted)

    def score_base(self, samples: Sequence[Sample]) -> Point:
        return self._judge.score(self._base_run, samples)[0]

    def _meets(self, length: int, margin: float) -> bool:
        self.point(length)
        return self._judge.meets(self.scored[length], margin)
