"""Score the runs' records sample by sample, and gather scores into a report's entries and verdicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean, median
from typing import Any

from dqc.generation.media import Media
from dqc.generation.offload import Offload
from dqc.generation.sampling import Sample
from dqc.tools.metrics.scores import Gates, PairScore, Scores, faults
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.metrics.statistics import sign_of, summarize
from dqc.tools.metrics.tensors import TensorError
from dqc.tools.report.exhibits import exhibit, files_of, input_files
from dqc.tools.report.pictures import stem_of
from dqc.tools.report.schema import (
    CandidateReport,
    PairedComparison,
    ReferenceReport,
    Report,
    Run,
    SampleReport,
    Trajectory,
)
from dqc.tools.runs import identity
from dqc.tools.runs.candidates import REFERENCE
from dqc.tools.runs.model_run import Job, ModelRun
from dqc.tools.runs.store import Facts


@dataclass
class Scored:
    """One run on one sample. It is all that travels between ranks."""

    report: SampleReport
    facts: dict[Job, Facts]
    # Each job's output against the run's own eager output. For a candidate, EAGER is against the reference's.
    scores: dict[Job, PairScore]
    # Path -> PNG or MP4.
    pictures: dict[str, bytes] = field(default_factory=dict)


def score_sample(runs: Sequence[ModelRun], sample: Sample, scorer: Scorer) -> list[Scored]:
    """The first run is the reference."""
    baseline = runs[0].record(Job.EAGER, sample).output()
    row = [_score_run(number, run, sample, baseline, scorer) for number, run in enumerate(runs)]
    inputs = input_files(sample.index, runs[0].input_pictures(sample))
    row[0].pictures |= inputs
    for scored in row:
        scored.report.inputs = list(inputs)
    return row


def _score_run(number: int, run: ModelRun, sample: Sample, baseline: Media, scorer: Scorer) -> Scored:
    name = run.model.name
    outputs: dict[Job, Media] = {job: run.record(job, sample).output() for job in run.jobs(sample) if job != Job.FORCED}
    eager = outputs[Job.EAGER]
    scores = {
        job: scorer.score(name, baseline if output is eager else eager, output) for job, output in outputs.items()
    }
    shown: list[Job] = [job for job in outputs if job in (Job.EAGER, Job.COMPILED)]
    # A candidate is judged as it would be served.
    served = shown[-1] if run.reference else Job.EAGER
    total = scores[served] if served == Job.EAGER else scorer.score(name, baseline, outputs[served])
    stems = stem_of(0, REFERENCE, sample.index), stem_of(number, name, sample.index, served)
    report, pictures = exhibit(total, stems, (baseline, outputs[served]), sample.prompt, sample.seed)
    report.fault = next(filter(None, [total.fault, *(scores[job].fault for job in shown)]), None)
    facts = {job: run.record(job, sample).facts() for job in run.jobs(sample)}
    for job in shown:
        if job != served:
            pictures |= files_of(stem_of(number, name, sample.index, job), outputs[job], total.worst_frame)
    return Scored(report, facts, scores, pictures)


def reference_report(run: ModelRun, scored: list[Scored]) -> ReferenceReport:
    return ReferenceReport(
        weight_bytes=run.plan.bytes,
        disk_bytes=identity.size_of(identity.weight_files(run.model)),
        eager=_run(scored, Job.EAGER),
        compiled=_run(scored, Job.COMPILED),
        compile_drift=_scores(scored, Job.COMPILED),
        against_itself=_scores(scored, Job.REPEAT),
        against_other_seed=_scores(scored, Job.OTHER_SEED),
        failures=faults([one.report for one in scored], "the reference's "),
    )


def candidate_report(run: ModelRun, scored: list[Scored], reference: ReferenceReport, gates: Gates) -> CandidateReport:
    samples = [one.report for one in scored]
    report = judge(run.model.name, samples, gates, reference.failures)
    report.recipe = run.model.recipe.to_dict() if run.model.recipe else None
    report.weight_bytes, report.dtype = run.plan.bytes, run.conditions.dtypes_text
    assert run.reference is not None
    files, own_files = identity.weight_files(run.model), identity.files_beyond(run.model, run.reference.model)
    report.disk_bytes = run.plan.bytes if run.model.recipe else identity.size_of(files)
    report.file_bytes = identity.size_of(own_files) if own_files != files else None
    report.eager, report.compiled = _run(scored, Job.EAGER), _run(scored, Job.COMPILED)
    report.quantization_error, report.compile_drift = _scores(scored, Job.EAGER), _scores(scored, Job.COMPILED)
    served = report.compiled or report.eager
    if served and reference.eager and not reference.failures and not faults(samples):
        report.speedup = reference.eager.seconds / served.seconds
        if report.compiled and reference.compiled:
            report.speedup_over_compiled = reference.compiled.seconds / report.compiled.seconds
    if probes := [one.facts for one in scored if Job.FORCED in one.facts]:
        free, forced = (_mean_steps([facts[job].trajectory for facts in probes]) for job in (Job.EAGER, Job.FORCED))
        report.trajectory = Trajectory(free_running=free, forced=forced)
        report.layers = probes[0][Job.FORCED].layers
    return report


def _scores(scored: list[Scored], job: Job) -> Scores | None:
    having = [one for one in scored if job in one.scores]
    if not having:
        return None
    return Scores.of_pairs([one.scores[job] for one in having], [one.report.prompt for one in having])


def _run(scored: list[Scored], job: Job) -> Run | None:
    facts = [one.facts[job] for one in scored if job in one.facts]
    if not facts:
        return None
    stages = [stage for stage in facts[0].stage_seconds if all(stage in fact.stage_seconds for fact in facts)]
    return Run(
        seconds=median(fact.seconds for fact in facts),
        stage_seconds={stage: median(fact.stage_seconds[stage] for fact in facts) for stage in stages},
        peak_memory_bytes=max(fact.peak_memory_bytes for fact in facts),
        compile_seconds=max(fact.compile_seconds for fact in facts),
        graphs=max(fact.graphs for fact in facts),
        fallbacks={block: reason for fact in facts for block, reason in fact.fallbacks.items()},
        offload=next((fact.offload for fact in facts if fact.offload != Offload.NONE), Offload.NONE.value),
        kernels={kernel: count for fact in facts for kernel, count in fact.kernels.items()},
    )


def _mean_steps(trajectories: list[list[TensorError | None]]) -> list[TensorError | None]:
    def mean(errors: Sequence[TensorError | None]) -> TensorError | None:
        if None in errors:
            return None
        return TensorError(**{name: fmean(getattr(e, name) for e in errors) for name in TensorError.model_fields})

    return [mean(errors) for errors in zip(*trajectories, strict=True)]


def judge(name: str, samples: list[SampleReport], gates: Gates, other_failures: list[str]) -> CandidateReport:
    scores = Scores.of_pairs(samples, [sample.prompt for sample in samples])
    failures = [*other_failures, *faults(samples), *gates.missed(samples)]
    verdict: dict[str, Any] = {"passed": not failures, "failures": failures, "over_limit": gates.count_over(samples)}
    return CandidateReport(name=name, samples=samples, **verdict, **dict(scores))


def applied_gates(asked: Gates, reference: Sequence[SampleReport]) -> Gates:
    return asked.with_defaults(Scores.of_pairs(reference, [sample.prompt for sample in reference]))


def report_of(candidates: list[CandidateReport], scorer: Scorer, **fields: Any) -> Report:
    passed, duels = all(candidate.passed for candidate in candidates), list(_paired_comparisons(candidates))
    return Report(passed=passed, candidates=candidates, duels=duels, notes=scorer.notes, **scorer.setups, **fields)


def _paired_comparisons(candidates: Sequence[CandidateReport]) -> Iterator[PairedComparison]:
    """Paired by sample: how hard a prompt is cancels out, which separate intervals cannot show."""
    faultless = [candidate for candidate in candidates if not faults(candidate.samples)]
    for first, second in combinations(faultless, 2):
        metric = first.headline
        pairs = [(a, b) for a, b in zip(first.samples, second.samples, strict=True) if a.of(metric) is not None]
        gaps = [a.of(metric) - b.of(metric) for a, b in pairs]
        difference = summarize(gaps, [a.prompt for a, _ in pairs])
        better = -1 if metric.is_distance else 1
        winner = {better: first.name, -better: second.name}.get(sign_of(difference, len(gaps)))
        yield PairedComparison(
            first=first.name, second=second.name, metric=metric.name, difference=difference, winner=winner
        )
