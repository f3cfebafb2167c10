"""What a reader must know beside the scores. Warnings put the result in doubt; notes only explain it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dqc.errors import DqcError
from dqc.generation import bf16
from dqc.models.tuned_for import departures
from dqc.tools.metrics.scores import Scores
from dqc.tools.report.schema import Report
from dqc.tools.runs.base import Model
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.runs.served import ServedRun

# A server whose PSNR is no further than this above another seed's has probably drawn from other noise.
OTHER_NOISE_DB = 3


def require_same_loras(reference: Model, candidates: list[Model]) -> None:
    """Where both sides have a record. Other tools' files and live adapters have none, and get a warning."""
    for candidate in candidates:
        if candidate.recipe is None and not reference.describe().has_additions:
            provenance = candidate.provenance()
            is_recorded = provenance.loras or (provenance.recipe and candidate.describe().folders)
            if is_recorded and (difference := _lora_difference(reference, candidate)):
                raise DqcError(f"{difference}, so the scores would measure that. Give --lora the same ones, or none.")


def warnings(runs: list[ModelRun], report: Report) -> Iterator[str]:
    """The first run is the reference's."""
    reference = runs[0].model
    other_seed = report.reference.against_other_seed
    for run, entry in zip(runs[1:], report.candidates, strict=True):
        if isinstance(run, ServedRun) and other_seed:
            yield from _like_another_seed(run, entry, other_seed)
        yield from _outside_its_tuning(run)
        for component in run.facts().unscored:
            yield (
                f"{run.model.name}: {component} is quantized but never ran, so these scores say nothing of it. "
                "Compare again with the --workflow, the inputs or the steps that use it."
            )
        if run.model.recipe is None:
            yield from _not_as_served(run, reference)
    for metric, limit in report.gates.limits.items():
        if other_seed and (summary := other_seed.of(metric)) and not metric.is_past(summary.mean, limit):
            yield (
                f"{metric.flag} {limit:g} is so loose that a different output, the reference with "
                "another seed, would pass it. Tighten it."
            )


def _like_another_seed(run: ServedRun, scores: Scores, other_seed: Scores) -> Iterator[str]:
    if scores.psnr.mean < other_seed.psnr.mean + OTHER_NOISE_DB:
        yield (
            f"{run.model.name} is about as far from the reference as another seed is. Check that it serves this "
            f"model, takes a seed, and runs in {run.conditions.dtypes_text}: another dtype may draw other noise."
        )


def _outside_its_tuning(run: ModelRun) -> Iterator[str]:
    recipe = run.model.recipe.to_dict() if run.model.recipe else run.model.provenance().recipe
    if (tuned_for := (recipe or {}).get("tuned_for")) and (found := departures(tuned_for, run.usage())):
        yield f"{run.model.name} was tuned for {found}. These scores hold for this run; tune again to meet its budget."


def _not_as_served(run: ModelRun, reference: Model) -> Iterator[str]:
    candidate, description = run.model, run.model.describe()
    if difference := _lora_difference(reference, candidate):
        yield f"{difference}, so its scores may measure that too."
    if not description.folders:
        return
    if reference.describe().has_additions:
        yield (
            f"The reference has adapters or hooks that {candidate.name} lacks, so its scores measure those too. "
            "Load it, add the same, and pass that pipeline as the candidate."
        )
    if description.each_dtype(None) != (run.conditions.dtype, run.conditions.other_dtypes):
        yield (
            f"{candidate.name} was scored in {run.conditions.dtypes_text}, as asked, which is not its default. "
            "Load it with that dtype too, or leave --dtype out."
        )


def _lora_difference(reference: Model, candidate: Model) -> str | None:
    expected, loras = reference.provenance().loras, candidate.provenance().loras
    if _merged(loras) == _merged(expected):
        return None
    return f"{candidate.name} has {_listed(loras)} merged, but the reference has {_listed(expected)}"


def notes(runs: list[ModelRun], report: Report) -> Iterator[str]:
    conditions = runs[0].conditions
    if bf16.is_emulated(conditions.device, conditions.dtype):
        yield (
            "This CPU has no BF16 instructions, so products were computed in FP32 and rounded to BF16 on both sides. "
            "The pictures are BF16's; the reference's time is close to FP32's."
        )
    if any(row.spec for row in runs[0].plan):
        yield "The reference is itself quantized, so these scores leave out its error."
    for run, entry in zip(runs, [report.reference, *report.candidates], strict=True):
        name = run.model.name
        yield from (f"{name}: {note}" for note in run.model.describe().notes)
        if run.conditions.dtypes_text != conditions.dtypes_text:
            yield f"{name} ran in its own dtype, {run.conditions.dtypes_text}."
        if isinstance(run, ServedRun):
            yield f"{name} took {run.latency:.3f} s for a picture (median), on hardware that dqc does not know."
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
