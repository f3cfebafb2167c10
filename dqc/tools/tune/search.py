"""Rank the layers, then find how far along that ranking the budget is met."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dqc.checkpoint.foreign.omni_names import fused_name
from dqc.errors import DqcError
from dqc.generation.sampling import Sample
from dqc.planning.recipe import Recipe, Setting
from dqc.tools.compare import judging
from dqc.tools.compare.candidates import Candidate
from dqc.tools.compare.model_run import Job, ModelRun
from dqc.tools.compare.scoring import Scorer
from dqc.tools.ranks import Ranks
from dqc.tools.report.schema import Gates, PairScore
from dqc.tools.tune import levels, sensitivity
from dqc.tools.tune.levels import Move, PrecisionLevel
from dqc.tools.tune.patterns import short_overrides, with_overrides
from dqc.tools.tune.schema import Point

# Bisection stops when the recipes on either side differ by less than this share of the price of the tuned layers.
CLOSE_ENOUGH = 0.005
# ...or after this many recipes, whatever the model's depth.
MOST_RECIPES = 16


@dataclass
class Search:
    """A recipe is known by its length: how many moves of `path` it has made."""

    reference: ModelRun
    base: Recipe
    gates: Gates
    scorer: Scorer
    ranks: Ranks
    samples: Sequence[Sample]
    work: Path
    path: list[Move] = field(default_factory=list)
    ladders: dict[str, list[PrecisionLevel]] = field(default_factory=dict)
    scored: dict[int, tuple[Point, list[PairScore]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._base_arm = self._arm(self.base, "the base recipe")
        self._rows = levels.tunable_rows(self._base_arm.plan, self.base)
        if not self._rows:
            raise DqcError("The recipe's top level quantizes no layer of a denoiser, so there is nothing to tune.")

    def rank_layers(self, max_bytes: float, fused: bool) -> None:
        by_level = zip(*(levels.settings_above(row, self.base) for row in self._rows), strict=True)
        settings = [{r.full_name: own for r, own in zip(self._rows, level, strict=True) if own} for level in by_level]
        *settings, untouched = filter(None, settings)
        arms = [self._base_arm, *(self._arm(self._raised(own), "a rung") for own in settings)]
        probed = self.samples[: sensitivity.MOST_SAMPLES]
        shares = self.ranks.everyones(
            sensitivity.Probe(self.reference, arms, self.work).run(self.ranks.share(probed), len(probed))
        )
        groups: dict[str, list[str]] = {}
        for row in self._rows:
            groups.setdefault(fused_name(row.full_name) if fused else row.full_name, []).append(row.full_name)
        self.ladders = {names[0]: [] for names in groups.values()}
        settings_by_level: list[Mapping[str, Setting | None]] = [dict.fromkeys(self.ladders), *settings, untouched]
        for number, (arm, own) in enumerate(zip([*arms, self.reference], settings_by_level, strict=True)):
            rows = {row.full_name: row for row in arm.plan}
            for names in (names for names in groups.values() if names[0] in own):
                effect = sum(share[number].get(name, 0) for share in shares for name in names) if arm.reference else 0
                self.ladders[names[0]].append(
                    PrecisionLevel(own[names[0]], tuple(rows[name] for name in names), effect)
                )
        self.path = levels.best_moves(self.ladders, max_bytes - self._base_arm.plan.bytes)

    def recipe(self, length: int) -> Recipe:
        rungs = (move.higher for move in self.path[:length])
        return self._raised({row.full_name: rung.setting for rung in rungs for row in rung.rows if rung.setting})

    def shortest(self, least: int, margin: float) -> int:
        """From `least` on, the first length that meets the gates by `margin` standard errors, or else the last."""
        if self._meets(least, margin):
            return least
        low, high = least, len(self.path)
        prices = [0.0]
        for move in self.path:
            prices.append(prices[-1] + max(move.higher.price - move.lower.price, 1))
        enough = CLOSE_ENOUGH * sum(rungs[0].price for rungs in self.ladders.values())
        while high - low > 1 and prices[high] - prices[low] > enough and len(self.scored) < MOST_RECIPES:
            # Few layers usually matter, so the halving is geometric.
            middle = min(max(round(math.sqrt((low + 1) * high)), low + 1), high - 1)
            low, high = (low, middle) if self._meets(middle, margin) else (middle, high)
        return high

    def point(self, length: int) -> Point:
        if length not in self.scored:
            self.scored[length] = self.score(length, self.samples)
        return self.scored[length][0]

    def score(self, length: int, samples: Sequence[Sample]) -> tuple[Point, list[PairScore]]:
        raised = len({row.full_name for move in self.path[:length] for row in move.higher.rows})
        arm, own = self._arm(self.recipe(length), f"with {raised} layers raised"), self.ranks.share(samples)
        self.reference.run(own)
        arm.run(own)
        scores = {}
        for sample in own:
            expected, actual = (one.record(Job.EAGER, sample).output() for one in (self.reference, arm))
            if fault := expected.fault():
                raise DqcError(f"The unquantized model's own output is {fault}. Check --dtype, and the sampling flags.")
            scores[sample.index] = self.scorer.score(arm.candidate.name, expected, actual)
        merged = {index: score for share in self.ranks.everyones(scores) for index, score in share.items()}
        pairs = [merged[sample.index] for sample in samples]
        summary = judging.summarize_scores(pairs, [sample.prompt for sample in samples])
        failures = [*judging.faults(pairs), *judging.missed(self.gates, summary)]
        return Point(
            weight_bytes=arm.plan.bytes, raised_layers=raised, samples=len(samples), failures=failures, **dict(summary)
        ), pairs

    def _meets(self, length: int, margin: float) -> bool:
        if self.point(length).failures:
            return False
        limits = {"lpips": self.gates.max_lpips, "ssim": self.gates.min_ssim, "psnr": self.gates.min_psnr}
        for metric, limit in limits.items():
            values = [getattr(pair, metric) for pair in self.scored[length][1]]
            if limit is not None and len(values) > 1:
                standard_error = statistics.stdev(values) / math.sqrt(len(values))
                if abs(limit - statistics.fmean(values)) < margin * standard_error:
                    return False
        return True

    def _raised(self, settings: dict[str, Setting]) -> Recipe:
        return with_overrides(self.base, short_overrides(self._base_arm.plan, settings))

    def _arm(self, recipe: Recipe, name: str) -> ModelRun:
        candidate = Candidate(name, self.reference.candidate.source, recipe)
        return ModelRun(candidate, self.reference.conditions, self.work, self.reference)
