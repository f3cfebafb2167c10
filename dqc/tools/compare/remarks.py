"""What a reader must know beside the scores. Warnings put the result in doubt; notes only explain it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dqc.generation import bf16
from dqc.tools.report.schema import Report
from dqc.tools.runs.model_run import ModelRun


def warnings(runs: list[ModelRun], report: Report) -> Iterator[str]:
    """The first run is the reference's."""
    expected, has_additions = runs[0].model.provenance().loras, runs[0].model.describe().has_additions
    for candidate in (run.model for run in runs[1:] if run.model.recipe is None):
        if _merged(loras := candidate.provenance().loras) != _merged(expected):
            yield (
                f"{candidate.name} has {_listed(loras)} merged, but the reference has {_listed(expected)}, so its "
                "scores measure that difference too. Give the reference the same ones with --lora."
            )
        if has_additions and candidate.describe().folders:
            yield (
                f"The reference has adapters or hooks that {candidate.name} lacks, so its scores measure those too. "
                "Load it, add the same, and pass that pipeline as the candidate."
            )
    other_seed = report.reference.against_other_seed
    for metric, limit in report.gates.limits.items():
        if other_seed and not report.gates.miss(metric, other_seed):
            yield (
                f"{metric.flag} {limit:g} is so loose that a different picture, the reference with "
                "another seed, would pass it. Tighten it."
            )


def notes(runs: list[ModelRun], report: Report) -> Iterator[str]:
    conditions = runs[0].conditions
    if bf16.is_emulated(conditions.device, conditions.dtype):
        yield (
            "This CPU has no BF16 instructions, so products were computed in FP32 and rounded to BF16 on both sides. "
            "The pictures are BF16's; the reference's time is close to FP32's."
        )
    if any(row.spec for row in runs[0].plan):
        yield "The reference is itself quantized, so these scores leave out its error."
    if runs[0].facts().has_sound:
        yield "The pipeline also makes sound, which is not scored."
    for run, entry in zip(runs, [report.reference, *report.candidates], strict=True):
        name = run.model.name
        yield from (f"{name}: {note}" for note in run.model.describe().notes)
        if run.reused:
            yield f"{name}: {run.reused} outputs, with their times, come from an earlier run on this hardware."
        for block, reason in entry.compiled.fallbacks.items() if entry.compiled else ():
            yield f"{name}: {block} did not compile, and ran eagerly ({reason})."
        if entry.compiled and not (entry.compiled.graphs or entry.compiled.fallbacks):
            yield f"{name}: nothing was compiled, so its compiled run ran eagerly. Is TORCHDYNAMO_DISABLE set?"
        yield from (f"{name}: {note.removeprefix(f'{name}: ')}" for note in run.facts().speed_notes)


def _merged(loras: list[dict[str, Any]]) -> list[tuple[str, float]]:
    return sorted((lora["sha256"], lora["scale"]) for lora in loras)


def _listed(loras: list[dict[str, Any]]) -> str:
    return " and ".join(f"the LoRA {lora['file']} at {lora['scale']:g}" for lora in loras) or "no recorded LoRA"
