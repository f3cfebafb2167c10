"""A whole comparison, in order: check, generate one model at a time, score, report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras
from dqc.errors import DqcError
from dqc.generation.prompts import Prompts
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.io.text import StrPath
from dqc.loading.dtypes import DtypesLike, dtypes_text
from dqc.tools.compare import judging, remarks, results
from dqc.tools.compare.candidates import Candidates, resolve
from dqc.tools.compare.command import python_call
from dqc.tools.compare.live import LiveCandidate
from dqc.tools.compare.model_run import ModelRun
from dqc.tools.compare.reference import Reference, folders_read_by
from dqc.tools.compare.scoring import Scorer
from dqc.tools.environment import describe_environment
from dqc.tools.ranks import Ranks, joined
from dqc.tools.report.output import ReportFolder, report_folder
from dqc.tools.report.schema import Gates, Report


def compare(
    model: StrPath | Any,
    candidates: Candidates,
    prompts: Prompts | None = None,
    *,
    out: StrPath | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    scheduler: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    dtype: DtypesLike | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    compile: bool = False,
    compile_fallback: bool = False,
    max_lpips: float | None = None,
    min_ssim: float | None = None,
    min_psnr: float | None = None,
    lpips_weights: StrPath | None = None,
    lpips_size: int | None = None,
    probes: int = 4,
    cache: bool = True,
    distributed: bool = False,
    revision: str | None = None,
    variant: str | None = None,
    local_files_only: bool = False,
    command: str | None = None,
    notes: Sequence[str] = (),
    lora: Loras | None = None,
    offload: str = "auto",
    lpips_network: str | None = None,
) -> Report:
    """Generate with the model and with each candidate, and score the differences. See docs/reports.md.

    `model` is a hub id, a folder or a live pipeline, which is run as it is. A candidate is a recipe, a checkpoint or
    a live pipeline; give a dict to name them. `dtype` defaults to BF16, or to a live model's own. `lora` is merged
    into the model and so into each recipe's candidate. With `out`, the report's files are written there and an
    interrupted run resumes. With `distributed`, every rank of a `torchrun` job must make this call. `command` and
    `notes` are shown in the report.
    """
    command = command or python_call(compare, locals())
    gates = Gates.checked(max_lpips, min_ssim, min_psnr)
    if probes < 0:
        raise DqcError("The number of probes cannot be negative. Use 0 for no trajectories or baselines.")
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(distributed))
        options = HubOptions(revision, variant, local_files_only=local_files_only)
        reference = Reference.of(model, options, lora, device, dtype, ranks)
        device = reference.device
        scorer = Scorer.create(gates, lpips_weights, lpips_size, device, not local_files_only, lpips_network)
        sampling = reference.sampling(
            prompts=prompts, seeds=seeds, steps=steps, scheduler=scheduler, arguments=arguments
        )
        conditions = reference.conditions(sampling, backend, offload)
        conditions = replace(conditions, compile=compile, compile_fallback=compile_fallback, probes=probes)
        others = resolve(candidates, reference.candidate)
        folder = stack.enter_context(report_folder(out, folders_read_by(reference.candidate, *others), ranks.is_first))

        references = Cache.named("references")
        references.prune()
        is_kept = cache and not isinstance(reference.candidate, LiveCandidate)
        runs = [ModelRun(reference.candidate, conditions, references.folder if is_kept else folder.work)]
        runs += [ModelRun(candidate, conditions, folder.work, runs[0]) for candidate in others]
        for run in runs:
            run.run(ranks.share(sampling.samples))
        scored = _score(runs, scorer, ranks, folder)

        report = None
        if ranks.is_first:
            baseline = results.reference_report(runs[0], scored[0])
            entries = [
                results.candidate_report(*pair, baseline, gates) for pair in zip(runs[1:], scored[1:], strict=True)
            ]
            report = Report(
                passed=all(entry.passed for entry in entries),
                model=reference.name,
                dtype=dtypes_text(conditions.dtypes),
                gates=gates,
                lpips=scorer.setup,
                reference=baseline,
                candidates=entries,
                duels=list(judging.paired_comparisons(entries)),
                environment=describe_environment(device) | {"ranks": str(ranks.size)},
                command=command,
            )
            report.notes = [*notes, *filter(None, [scorer.note]), *remarks.notes(runs, report)]
            report.warnings = list(remarks.warnings(runs, report))
            folder.write(report)
        report = ranks.from_first(report)
        assert report is not None
        return report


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
