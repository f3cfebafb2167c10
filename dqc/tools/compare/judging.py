"""From the scores of single pairs to summaries, gates and verdicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

from dqc.tools.metrics.statistics import Summary, sign_of, summarize
from dqc.tools.report.schema import CandidateReport, Gates, PairedComparison, PairScore, SampleReport, Scores


def summarize_scores(pairs: Sequence[PairScore], prompts: Sequence[str | None]) -> Scores:
    def summary(metric: str) -> Summary | None:
        values = [getattr(pair, metric) for pair in pairs]
        return None if None in values else summarize(values, prompts)

    return Scores.model_validate({metric: summary(metric) for metric in Scores.model_fields})


def faults(samples: Sequence[PairScore], whose: str = "") -> list[str]:
    counts = Counter(sample.fault for sample in samples if sample.fault)
    return [f"{count} of {whose}{len(samples)} outputs: {fault}" for fault, count in counts.items()]


def judge(name: str, samples: list[SampleReport], gates: Gates, other_failures: list[str]) -> CandidateReport:
    scores = summarize_scores(samples, [sample.prompt for sample in samples])
    failures = [*other_failures, *faults(samples), *missed(gates, scores)]
    return CandidateReport(name=name, passed=not failures, failures=failures, samples=samples, **dict(scores))


def paired_comparisons(candidates: Sequence[CandidateReport]) -> Iterator[PairedComparison]:
    """Paired by sample: how hard a prompt is cancels out, which separate intervals cannot show."""
    sound = [candidate for candidate in candidates if not faults(candidate.samples)]
    for first, second in combinations(sound, 2):
        metric, better = ("lpips", -1) if first.lpips else ("ssim", 1)
        gaps = [getattr(a, metric) - getattr(b, metric) for a, b in zip(first.samples, second.samples, strict=True)]
        difference = summarize(gaps, [sample.prompt for sample in first.samples])
        winner = {better: first.name, -better: second.name}.get(sign_of(difference, len(gaps)))
        yield PairedComparison(
            first=first.name, second=second.name, metric=metric, difference=difference, winner=winner
        )


def missed(gates: Gates, scores: Scores) -> Iterator[str]:
    if gates.max_lpips is not None and scores.lpips and scores.lpips.mean > gates.max_lpips:
        yield f"mean LPIPS {scores.lpips.mean:.4g} is above {gates.max_lpips:g}"
    for label, summary, least in (("SSIM", scores.ssim, gates.min_ssim), ("PSNR", scores.psnr, gates.min_psnr)):
        if least is not None and summary.mean < least:
            yield f"mean {label} {summary.mean:.4g} is below {least:g}"
