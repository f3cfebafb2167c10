"""A whole comparison, in order: check, generate one model at a time, score, report."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dqc import api
from dqc.backends import parse_pin
from dqc.backends.hardware import parse_device
from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.single_file import open_source
from dqc.errors import DqcError
from dqc.generation import bf16
from dqc.generation.sampling import Sampling
from dqc.io import progress
from dqc.io.cache import Cache
from dqc.io.text import StrPath
from dqc.tools.compare import judging, results
from dqc.tools.compare.candidates import REFERENCE, Candidate, Candidates, resolve
from dqc.tools.compare.command import python_call
from dqc.tools.compare.model_run import Conditions, ModelRun
from dqc.tools.compare.scoring import Scorer
from dqc.tools.environment import describe_environment
from dqc.tools.ranks import Ranks, joined
from dqc.tools.report.output import ReportFolder, report_folder
from dqc.tools.report.schema import Gates, Report


def compare(
    model: StrPath | Any,
    candidates: Candidates,
    prompts: Sequence[str] | StrPath | None = None,
    *,
    out: StrPath | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    scheduler: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str = "bfloat16",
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
) -> Report:
    """Generate with the model and with each candidate, and score the differences. See docs/reports.md.

    `model` is a hub id, a folder or a live pipeline. A candidate is a recipe or a checkpoint; give a dict to name
    them. With `out`, the report's files are written there and an interrupted run resumes. With `distributed`,
    every rank of a `torchrun` job must make this call. `command` and `notes` are shown in the report.
    """
    command = command or python_call(compare, locals())
    gates = Gates.checked(max_lpips, min_ssim, min_psnr)
    if probes < 0:
        raise DqcError("The number of probes cannot be negative. Use 0 for no trajectories or yardsticks.")
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(distributed))
        device = parse_device(device or ranks.device())
        scorer = Scorer.create(gates, lpips_weights, lpips_size, device, download=not local_files_only)
        name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        if not isinstance(model, str | os.PathLike):  # Saved, so that the caller's pipeline stays as it is.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            api.save(model, copy)
            model, cache = copy, False
        source = open_source(model, HubOptions(revision, variant, local_files_only=local_files_only))
        sampling = Sampling.of(source, prompts, seeds, steps, scheduler, arguments)
        conditions = Conditions(
            sampling, device, parse_dtype(dtype), parse_pin(backend), compile, compile_fallback, probes
        )
        others = resolve(candidates, source)
        inputs = tuple(candidate.source.location.folder for candidate in others)
        folder = stack.enter_context(report_folder(out, (source.location.folder, *inputs), ranks.is_first))

        references = Cache.named("references")
        references.prune()
        kept = references.folder if cache else folder.work
        reference = ModelRun(Candidate(REFERENCE, source, None), conditions, kept)
        arms = [reference, *(ModelRun(candidate, conditions, folder.work, reference) for candidate in others)]
        for arm in arms:
            arm.run(ranks.share(sampling.samples))
        scored = _score(arms, scorer, ranks, folder)

        report = None
        if ranks.is_first:
            baseline = results.reference_report(reference, scored[0])
            entries = [
                results.candidate_report(*pair, baseline, gates) for pair in zip(arms[1:], scored[1:], strict=True)
            ]
            report = Report(
                passed=all(entry.passed for entry in entries),
                model=name,
                dtype=dtype_name(conditions.dtype),
                gates=gates,
                lpips=scorer.setup,
                reference=baseline,
                candidates=entries,
                duels=list(judging.duels(entries)),
                environment=describe_environment(device) | {"ranks": str(ranks.size)},
                command=command,
            )
            report.notes = [*notes, *filter(None, [scorer.note]), *_notes(arms, report)]
            folder.write(report)
        report = ranks.from_first(report)
        assert report is not None
        return report


def _score(arms: list[ModelRun], scorer: Scorer, ranks: Ranks, folder: ReportFolder) -> list[list[results.Scored]]:
    """By arm, then sample. Ranks send one sample at a time, so they need no shared disk and pictures never pile up."""
    samples = arms[0].conditions.sampling.samples
    by_arm: list[list[results.Scored]] = [[] for _ in arms]
    with progress.task("Scoring", len(samples)) as advance:
        for start in range(0, len(samples), ranks.size):
            own = ranks.share(samples[start : start + ranks.size])
            for row in filter(None, ranks.collect(results.score_sample(arms, own[0], scorer) if own else None)):
                for kept, scored in zip(by_arm, row, strict=True):
                    while scored.pictures:
                        folder.add_picture(*scored.pictures.popitem())
                    kept.append(scored)
                advance(1)
    return by_arm


def _notes(arms: list[ModelRun], report: Report) -> Iterator[str]:
    conditions = arms[0].conditions
    if bf16.is_emulated(conditions.device, conditions.dtype):
        yield (
            "This CPU has no BF16 instructions, so products were computed in FP32 and rounded to BF16 on both sides. "
            "The pictures are BF16's; the reference's time is close to FP32's."
        )
    if any(row.spec for row in arms[0].plan):
        yield "The reference is itself quantized, so these scores leave out its error."
    for arm, entry in zip(arms, [report.reference, *report.candidates], strict=True):
        name = arm.candidate.name
        if arm.reused:
            yield f"{name}: {arm.reused} outputs, with their times, come from an earlier run on this hardware."
        for block, reason in entry.compiled.fallbacks.items() if entry.compiled else ():
            yield f"{name}: {block} did not compile, and ran eagerly ({reason})."
        if entry.compiled and not (entry.compiled.graphs or entry.compiled.fallbacks):
            yield f"{name}: nothing was compiled, so its compiled arm ran eagerly. Is TORCHDYNAMO_DISABLE set?"
        kernels = entry.eager.kernels if entry.eager else {}
        if emulated := sum(count for kernel, count in kernels.items() if "emulated" in kernel):
            yield (
                f"{name}: {emulated} of {sum(kernels.values())} quantized layers were emulated (widened before the "
                "product), which gives the same pictures but no gain in speed."
            )
