"""The pictures on a tuning's page: the confirmation's worst pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from dqc.generation.sampling import Sample
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.report import pictures, wording
from dqc.tools.report.schema import PairScore
from dqc.tools.tune.judge import Judge, job_of

MOST_PAIRS, SIDE = 6, 512


@dataclass(frozen=True)
class Pair:
    sample: Sample
    score: PairScore
    size: tuple[int, int]
    # The reference, the recipe's picture and their difference, as data URIs. For video, those of the worst frame.
    views: list[str]


def worst_pairs(judge: Judge, run: ModelRun, samples: Sequence[Sample]) -> list[Pair]:
    """Every rank must call it, since each holds the pictures of its own samples."""
    scores = dict(zip(samples, judge.score(run, samples)[1], strict=True))
    worst = sorted(samples, key=lambda sample: wording.badness(scores[sample]), reverse=True)[:MOST_PAIRS]
    own = [
        _pair(judge.reference, run, sample, scores[sample]) for sample in judge.ranks.share(samples) if sample in worst
    ]
    return sorted((pair for share in judge.ranks.collect(own) for pair in share), key=lambda p: worst.index(p.sample))


def _pair(reference: ModelRun, run: ModelRun, sample: Sample, score: PairScore) -> Pair:
    by_frame = [-frame.ssim if frame.lpips is None else frame.lpips for frame in score.frames] or [0]
    outputs = (one.record(job_of(one), sample).output() for one in (reference, run))
    a, b = (Image.fromarray(output.frames[by_frame.index(max(by_frame))]) for output in outputs)
    return Pair(sample, score, a.size, [pictures.data_uri(one, SIDE) for one in (a, b, pictures.difference_map(a, b))])
