"""A whole comparison, in order: check, generate one model at a time, score, report."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dqc.errors import DqcError
from dqc.generation.prompts import Prompts
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.io.text import StrPath
from dqc.tools.compare import remarks, results
from dqc.tools.environment import describe_environment
from dqc.tools.keywords import with_flat_keywords
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.ranks import Ranks, joined
from dqc.tools.report.output import ReportFolder, report_folder
from dqc.tools.report.schema import CandidateReport, ReferenceReport, Report
from dqc.tools.runs import identity
from dqc.tools.runs.candidates import Candidates, find_reference, name_of, resolve
from dqc.tools.runs.command import python_call
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.runs.options import TIMEOUT, LoadingOptions, SamplingOptions
from dqc.tools.runs.served import ServedModel, ServedRun


@with_flat_keywords
def compare(
    model: StrPath | Any,
    candidates: Candidates,
    prompts: Prompts | None = None,
    *,
    out: StrPath | None = None,
    compile: bool = False,
    compile_fallback: bool = False,
    probes: int = 4,
    cache: bool = True,
    timeout: float = TIMEOUT,
    allow_pickle: bool = False,
    command: str | None = None,
    notes: Sequence[str] = (),
    gates: Gates,
    metrics: MetricOptions,
    sampling: SamplingOptions,
    loading: LoadingOptions,
) -> Report:
    """Generate with the model and with each candidate, and score the differences. See docs/reports.md.

    `model` is a hub id, a folder or a live pipeline, which is run as it is. A candidate is a recipe, a checkpoint, a
    live pipeline, or the address of a server, which gets `timeout` seconds for each picture; give a dict to name them.
    By default each runs in the dtypes that `dqc.load` gives it. `lora` is merged into the model and so into each
    recipe's candidate. With `out`, the report's files are written there and an interrupted run resumes. With
    `distributed`, every rank of a `torchrun` job must make this call. `command` and `notes` are shown in the report.
    With `allow_pickle`, a candidate's folder may hold .bin files. Loading those can run code.
    """
    command = command or python_call(compare, locals())
    if probes < 0:
        raise DqcError("The number of probes cannot be negative. Use 0 for no trajectories or baselines.")
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(loading.distributed))
        reference, conditions = find_reference(model, prompts, sampling, loading, ranks)
        conditions = replace(conditions, compile=compile, compile_fallback=compile_fallback, probes=probes)
        scorer = Scorer.create(gates, metrics, conditions.device, not loading.local_files_only)
        others = resolve(candidates, reference, timeout, allow_pickle)
        remarks.require_same_loras(reference, others)
        inputs = [candidate.describe().folders for candidate in (reference, *others)]
        folder = stack.enter_context(report_folder(out, sum(inputs, ()), ranks.is_first))

        references, work = Cache.named("references"), Cache(folder.work)
        references.prune()
        is_kept = cache and inputs[0]  # Only files can show that a model is still the same.
        runs = [ModelRun.prepare(reference, conditions, references if is_kept else work)]
        for candidate in others:
            kind = ServedRun if isinstance(candidate, ServedModel) else ModelRun
            runs.append(kind.prepare(candidate, conditions, work, runs[0]))
        # Now, while the files are those that are about to be run.
        is_saved = out is not None and ranks.is_first
        base_keys = identity.reference_keys(reference) if is_saved else []
        keys = [identity.candidate_key(run.model, reference, run.conditions) if is_saved else None for run in runs[1:]]
        for run in runs:
            run.run(ranks.share(conditions.sampling.samples))
        scored = _score(runs, scorer, ranks, folder)

        report = None
        if ranks.is_first:
            baseline = results.reference_report(runs[0], scored[0])
            applied = results.applied_gates(gates, [first.report for first in scored[0]])
            entries = [_entry(*pair, baseline, applied) for pair in zip(runs[1:], scored[1:], strict=True)]
            baseline.weights_keys = base_keys
            for entry, key in zip(entries, keys, strict=True):
                entry.weights_key = key
            report = results.report_of(
                entries,
                scorer,
                model=name_of(model),
                dtype=conditions.dtypes_text,
                gates=applied,
                settings=_public_settings(conditions.sampling, sampling.scheduler),
                reference=baseline,
                environment=describe_environment(conditions.device) | {"ranks": str(ranks.size)},
                command=command,
            )
            report.notes = [*notes, *report.notes, *applied.notes_on_defaults(gates), *remarks.notes(runs, report)]
            report.warnings = list(remarks.warnings(runs, report))
            folder.write(report)
        report = ranks.from_first(report)
        assert report is not None
        return report


def _public_settings(sampling: Sampling, scheduler: str | None) -> dict[str, Any]:
    """Arguments that are text or pictures are the user's own."""
    numbers = {name: value for name, value in sampling.arguments.items() if isinstance(value, int | float)}
    return numbers | ({"scheduler": scheduler} if scheduler else {})


def _entry(run: ModelRun, scored: list[results.Scored], reference: ReferenceReport, gates: Gates) -> CandidateReport:
    """Of a server, only the pictures are known."""
    if isinstance(run, ServedRun):
        return results.judge(run.model.name, [sample.report for sample in scored], gates, reference.failures)
    return results.candidate_report(run, scored, reference, gates)


def _score(runs: list[ModelRun], scorer: Scorer, ranks: Ranks, folder: ReportFolder) -> list[list[results.Scored]]:
    """By run, then sample. Ranks send one sample at a time, so they need no shared disk and pictures never pile up."""
    samples = runs[0].conditions.sampling.samples
    by_run: list[list[results.Scored]] = [[] for _ in runs]
    with progress.task("Scoring", len(samples)) as advance:
        for start in range(0, len(samples), ranks.size):
            own = ranks.share(samples[start : start + ranks.size])
            for row in filter(None, ranks.collect(results.score_sample(runs, own[0], scorer) if own else None)):
                for kept, scored in zip(by_run, row, strict=True):
                    while scored.pictures:
                        folder.add_picture(*scored.pictures.popitem())
                    kept.append(scored)
                advance(1)
    return by_run
