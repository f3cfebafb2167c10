"""`--goal size`: rank the layers, then find how far along that ranking the budget is met."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dqc.errors import DqcError
from dqc.generation.sampling import Sample
from dqc.io.sizes import format_bytes
from dqc.models.components import Kind, named
from dqc.planning.recipe import Recipe
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.levels import Move, PrecisionLevel, best_moves, tunable_rows
from dqc.tools.tune.patterns import short_overrides, with_components, with_overrides
from dqc.tools.tune.ranking import Ranking
from dqc.tools.tune.schema import Point, RaisedLayer
from dqc.tools.tune.task import MARGINS, Outcome, Scored, Task

# Bisection stops when the recipes on either side differ by less than this share of the price of the tuned layers.
CLOSE_ENOUGH = 0.005
# ...or after this many recipes, whatever the model's depth.
MOST_RECIPES = 16


@dataclass
class Search:
    """A recipe is known by its length: how many moves of `path` it has made from every layer's cheapest level.

    That is the base recipe's own level, except that a trellis-coded method also has the narrower widths below it.
    """

    task: Task
    base: Recipe
    base_run: ModelRun
    # For each group of layers, by the name of its first: its level in the base recipe, and its cheapest.
    base_levels: dict[str, PrecisionLevel]
    lowest_levels: dict[str, PrecisionLevel]
    path: list[Move] = field(default_factory=list)
    scored: dict[int, Scored] = field(default_factory=dict)

    @classmethod
    def ranked(cls, task: Task, base: Recipe) -> Search:
        base_run = task.reference.prepare_recipe(base, "the base recipe")
        if not tunable_rows(base_run.plan, base):
            raise DqcError("The recipe's top level quantizes no layer of a denoiser, so there is nothing to tune.")
        groups = {levels[0].rows[0].full_name: levels for levels in Ranking(task, base, base_run.plan).levels()}
        by_price = {name: sorted(levels, key=lambda level: level.price) for name, levels in groups.items()}
        base_levels = {name: levels[0] for name, levels in groups.items()}
        search = cls(task, base, base_run, base_levels, {name: levels[0] for name, levels in by_price.items()})
        least_bytes = base_run.plan.bytes + sum(change.bytes for change in search.changes(0))
        search.path = best_moves(by_price, math.inf if task.max_bytes is None else task.max_bytes - least_bytes)
        return search

    def changes(self, length: int) -> list[Move]:
        """From the base recipe's levels: the promotions in the order that they began, then the demotions."""
        reached = {move.layer: move.after for move in self.path[:length]}
        reached |= {name: level for name, level in self.lowest_levels.items() if name not in reached}
        moves = (Move(self.base_levels[name], level) for name, level in reached.items() if level.setting)
        return sorted(moves, key=lambda move: move.after.price < move.before.price)

    def recipe(self, length: int) -> Recipe:
        chosen = [(row, c.after.setting) for c in self.changes(length) for row in c.after.rows if c.after.setting]
        denoisers = named(self.base_run.plan.kinds, Kind.DENOISER)
        layers = {row.full_name: setting for row, setting in chosen if row.component in denoisers}
        encoders = {row.component: setting for row, setting in chosen if row.full_name not in layers}
        return with_components(with_overrides(self.base, short_overrides(self.base_run.plan, layers)), encoders)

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
            self.scored[length] = self.score(length, self.task.searched)
        return self.scored[length][0]

    def score(self, length: int, samples: Sequence[Sample]) -> Scored:
        changes = self.changes(length)
        promoted = sum(len(change.after.rows) for change in changes if change.after.price >= change.before.price)
        name = f"with {sum(len(change.after.rows) for change in changes)} layers changed"
        return self.task.score(self.task.reference.prepare_recipe(self.recipe(length), name), samples, promoted)

    def changed_layers(self, length: int) -> list[RaisedLayer]:
        total = sum(level.sensitivity for level in self.base_levels.values()) or 1
        return [
            RaisedLayer(
                name=change.name,
                before=change.before.rows[0].label,
                after=change.after.rows[0].label,
                added_bytes=change.bytes,
                share_before=change.before.sensitivity / total,
                share_after=change.after.sensitivity / total,
            )
            for change in self.changes(length)
        ]

    def _meets(self, length: int, margin: float) -> bool:
        self.point(length)
        return self.task.meets(self.scored[length], margin)


def tune_for_size(task: Task, base: Recipe) -> Outcome:
    """The smallest recipe that meets the gates, or the most faithful one within a size."""
    search = Search.ranked(task, base)
    length, confirmed, tries = _find(search, task.unseen)
    failures, notes = [], []
    if task.max_bytes is not None and confirmed.weight_bytes > task.max_bytes:
        least = "the smallest recipe" if search.changes(0) else "the base recipe"
        failures.append(f"even {least} takes {format_bytes(confirmed.weight_bytes)}")
    if slowed := sum(change.drops_activations for change in search.changes(length)):
        notes.append(
            f"{slowed} layers became weight-only. That costs no bytes, but speed on cards with the format built in."
        )
    return Outcome(
        recipe=search.recipe(length),
        run=task.reference.prepare_recipe(search.recipe(length), "tuned"),
        tries=tries,
        confirmed=confirmed,
        base=task.score(search.base_run, task.unseen[tries - 1])[0],
        frontier=[search.point(scored) for scored in sorted(search.scored)],
        raised=search.changed_layers(length),
        failures=failures,
        notes=notes,
    )


def _find(search: Search, unseen: Sequence[Sequence[Sample]]) -> tuple[int, Point, int]:
    """The recipe's length, its score on samples that the search never saw, and how many such sets that took."""
    last = len(search.path)
    if not search.task.gates.limits:
        for length in (0, last // 8, last // 4, last // 2, last):  # Only for the plot.
            search.point(length)
        return last, search.score(last, unseen[0])[0], 1
    least = 0
    for tries, (margin, samples) in enumerate(zip(MARGINS, unseen, strict=True), 1):
        length = search.shortest(least, margin)
        search.point(length)
        confirmed = search.score(length, samples)[0]
        if not confirmed.failures or length == last or tries == len(MARGINS):
            break
        least = min(length + 1 + length // 4, last)
    return length, confirmed, tries
