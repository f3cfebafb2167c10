"""Score and time a recipe against the reference, with the samples shared among the ranks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dqc.errors import DqcError
from dqc.generation.sampling import Sample
from dqc.tools.compare import judging
from dqc.tools.compare.model_run import Job, ModelRun
from dqc.tools.compare.scoring import Scorer
from dqc.tools.compare.store import Facts
from dqc.tools.ranks import Ranks
from dqc.tools.report.schema import Gates, PairScore
from dqc.tools.tune.schema import Point

# A recipe's scores, and those of each of its samples.
Scored = tuple[Point, list[PairScore]]


@dataclass(frozen=True)
class Judge:
    reference: ModelRun
    gates: Gates
    scorer: Scorer
    ranks: Ranks

    def score(self, run: ModelRun, samples: Sequence[Sample], promoted: int = 0) -> Scored:
        own = self.ranks.share(samples)
        self.reference.run(own)
        run.run(own)
        scores = {}
        for sample in own:
            expected, actual = (one.record(job_of(one), sample).output() for one in (self.reference, run))
            if fault := expected.fault():
                raise DqcError(f"The unquantized model's own output is {fault}. Check --dtype, and the sampling flags.")
            scores[sample.index] = self.scorer.score(run.candidate.name, expected, actual)
        merged = {index: score for share in self.ranks.everyones(scores) for index, score in share.items()}
        pairs = [merged[sample.index] for sample in samples]
        summary = judging.summarize_scores(pairs, [sample.prompt for sample in samples])
        failures = [*judging.faults(pairs), *judging.missed(self.gates, summary)]
        facts: dict[str, Any] = {"weight_bytes": run.plan.bytes, "raised_layers": promoted, "samples": len(samples)}
        return Point(failures=failures, **facts, **dict(summary)), pairs

    def meets(self, scored: Scored, margin: float) -> bool:
        """Whether the gates are met by `margin` standard errors."""
        point, pairs = scored
        limits = {"lpips": self.gates.max_lpips, "ssim": self.gates.min_ssim, "psnr": self.gates.min_psnr}
        for metric, limit in limits.items():
            values = [getattr(pair, metric) for pair in pairs]
            if limit is not None and len(values) > 1:
                standard_error = statistics.stdev(values) / math.sqrt(len(values))
                if abs(limit - statistics.fmean(values)) < margin * standard_error:
                    return False
        return not point.failures

    def timings(self, run: ModelRun, samples: Sequence[Sample]) -> list[Facts]:
        """Every rank gets them all, so that all decide alike."""
        run.run(own := self.ranks.share(samples))
        shares = self.ranks.everyones([run.record(job_of(run), sample).facts() for sample in own])
        return [facts for share in shares for facts in share]


def job_of(run: ModelRun) -> Job:
    return Job.COMPILED if run.conditions.compile else Job.EAGER
