"""From the scores of single pairs to verdicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from dqc.tools.metrics.scores import Gates, Scores, faults
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.metrics.statistics import sign_of, summarize
from dqc.tools.report.schema import CandidateReport, PairedComparison, Report, SampleReport


def judge(name: str, samples: list[SampleReport], gates: Gates, other_failures: list[str]) -> CandidateReport:
    scores = Scores.of_pairs(samples, [sample.prompt for sample in samples])
    failures = [*other_failures, *faults(samples), *gates.missed(scores)]
    return CandidateReport(name=name, passed=not failures, failures=failures, samples=samples, **dict(scores))


def report_of(candidates: list[CandidateReport], scorer: Scorer, **fields: Any) -> Report:
    passed, duels = all(candidate.passed for candidate in candidates), list(_paired_comparisons(candidates))
    return Report(passed=passed, candidates=candidates, duels=duels, notes=scorer.notes, **scorer.setups, **fields)


def _paired_comparisons(candidates: Sequence[CandidateReport]) -> Iterator[PairedComparison]:
    """Paired by sample: how hard a prompt is cancels out, which separate intervals cannot show."""
    faultless = [candidate for candidate in candidates if not faults(candidate.samples)]
    for first, second in combinations(faultless, 2):
        metric = first.headline
        gaps = [a.of(metric) - b.of(metric) for a, b in zip(first.samples, second.samples, strict=True)]
        difference = summarize(gaps, [sample.prompt for sample in first.samples])
        better = -1 if metric.is_distance else 1
        winner = {better: first.name, -better: second.name}.get(sign_of(difference, len(gaps)))
        yield PairedComparison(
            first=first.name, second=second.name, metric=metric.name, difference=difference, winner=winner
        )
