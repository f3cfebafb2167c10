"""A report's scores and pictures on a model card, once it is known to be of the very weights that are written.

A card is published. So it takes no command, no input picture, and no prompt but dqc's own.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dqc.checkpoint.model_card import PICTURES, Proof
from dqc.errors import DqcError
from dqc.generation.prompts import builtin_prompts
from dqc.io.markdown import plain, table, table_of_markup
from dqc.io.public import public_text
from dqc.loading.load_plan import LoadPlan
from dqc.tools.report import wording
from dqc.tools.report.output import intact_files
from dqc.tools.report.schema import REPORT_JSON, CandidateReport, Report, SampleReport
from dqc.tools.runs import identity

CURE = "Run dqc compare on this model with the same recipe, --lora and --dtype, and name that report."


def proof_from(folder: Path, load_plan: LoadPlan) -> Proof:
    """What cannot be right is refused now. Whether a checkpoint's scores hold shows only once it is written again."""
    folder = folder.expanduser()
    folder = folder.parent if folder.is_file() else folder
    if not (folder / REPORT_JSON).is_file():
        raise DqcError(f"{folder} has no {REPORT_JSON}. Name the folder that dqc compare wrote.")
    report, intact = Report.load(folder), intact_files(folder / REPORT_JSON)
    if not report.reference.weights_keys:
        raise DqcError(f"The report in {folder} does not say which weights it scored. {CURE}")
    shown = {path for entry in report.candidates for _, sample in _examples(report, entry) for path in _pair(sample)}
    if changed := sorted({REPORT_JSON, *shown} - intact):
        raise DqcError(f"{folder / changed[0]} is not as dqc wrote it, so it proves nothing. {CURE}")
    if not set(identity.base_keys(load_plan.source, load_plan.lora)) <= set(report.reference.weights_keys):
        raise DqcError(f"The report in {folder} is against other weights ({report.model}), or other LoRAs. {CURE}")
    # A method is scored as a whole pipeline in dqc's own format. Another layout may round it otherwise.
    needs_files = load_plan.layout is not None or load_plan.source.pipeline_index is None
    planned = None if needs_files else identity.plan_key(load_plan)
    entries = [entry for entry in report.candidates if entry.weights_key]
    matching = [entry for entry in entries if entry.weights_key == planned]
    if not (possible := matching or [entry for entry in entries if entry.recipe is None]):
        raise _other_weights(folder, report, needs_files)
    return partial(_section, folder, report, possible, bool(matching))


def _other_weights(folder: Path, report: Report, needs_files: bool) -> DqcError:
    names = ", ".join(entry.name for entry in report.candidates)
    cure = "Write it without --report, run dqc compare on the result, and write it again with --report and --force."
    return DqcError(f"The report in {folder} scored other weights than these: {names}. {cure if needs_files else CURE}")


def _section(folder: Path, report: Report, possible: list[CandidateReport], is_certain: bool, staged: Path) -> str:
    if not is_certain:
        written = identity.files_key(staged.rglob("*.safetensors"))
        if not (possible := [entry for entry in possible if entry.weights_key == written]):
            raise _other_weights(folder, report, needs_files=True)
    entry, rows, public_prompts = possible[0], [], builtin_prompts()
    (staged / PICTURES).mkdir(exist_ok=True)
    for label, sample in _examples(report, entry):
        names = [f"{PICTURES}{label.lower()}-{side}.png" for side in ("base", "quantized")]
        for path, name in zip(_pair(sample), names, strict=True):
            shutil.copyfile(folder / path, staged / name)
        about = [f"**{label}**", plain(sample.fault or wording.pair_text(sample))]
        if sample.prompt in public_prompts:
            about.append(plain(f"“{sample.prompt}”, seed {sample.seed}"))
        rows.append(["<br>".join(about), *(f'<img src="{name}" width="320">' for name in names)])
    pictures = table_of_markup(["Pair", "Base model", "This model"], rows)
    return "\n\n".join([*_scores(report, entry), pictures])


def _examples(report: Report, entry: CandidateReport) -> list[tuple[str, SampleReport]]:
    """Chosen by rank, so that nobody picks the flattering ones."""
    ranked = sorted(entry.samples, key=report.gates.severity)
    places = {0: "Best", len(ranked) // 2: "Median"} | {len(ranked) - 1: "Worst"}
    return [(label, ranked[place]) for place, label in places.items()]


def _pair(sample: SampleReport) -> tuple[str, str]:
    return sample.reference_image, sample.image


def _scores(report: Report, entry: CandidateReport) -> Iterator[str]:
    rows = [{"Against the base model": "this model", **wording.score_cells(entry)}]
    if other_seed := report.reference.against_other_seed:
        rows.append({"Against the base model": "another seed, for scale", **wording.score_cells(other_seed)})
    scores = wording.Table.of("", rows, "")
    yield table(scores.header, scores.rows)
    if not entry.passed:
        yield f"**It failed its check:** {plain('; '.join(entry.failures))}."
    elif gate := report.gates.text():
        yield f"It passed the gate ({plain(gate)})."
    for warning in report.warnings:
        others = [other.name for other in report.candidates if other.name != entry.name]
        if not warning.startswith(tuple(f"{name}{mark}" for name in others for mark in " :")):
            yield f"> **Warning:** {plain(public_text(warning))}"
    settings = ", ".join(f"{name}={value}" for name, value in report.settings.items()) or "the pipeline's defaults"
    environment = report.environment
    versions = ", ".join(f"{name} {environment[name]}" for name in ("dqc", "torch", "diffusers"))
    method = wording.method(report).replace(" for each candidate", " with the same prompts and noise")
    clips = " Of a clip, the worst frame is shown." if entry.samples[0].clip else ""
    yield plain(
        f"Method: {method} Settings: {settings}. Measured on {environment['hardware']}, with {versions}.{clips}"
    )
