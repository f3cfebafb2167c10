"""The report's sentences and tables as plain text. The terminal, the Markdown and the page all show these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dqc.generation.stages import Stage
from dqc.io.sizes import format_bytes
from dqc.speedups import SPEEDUPS
from dqc.tools.metrics import METRICS
from dqc.tools.metrics.scores import PairScore, Scores
from dqc.tools.metrics.statistics import MIN_INDEPENDENT, Summary
from dqc.tools.report.schema import CandidateReport, ModelReport, PairedComparison, Report, Run

ABSENT = "–"
TOP_LAYERS = 10
NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""

    @classmethod
    def of(cls, title: str, rows: list[dict[str, str]], caption: str) -> Table:
        """Each row is by column title. A column with nothing in it is left out."""
        header = [*dict.fromkeys(name for row in rows for name in row if any(r[name] != ABSENT for r in rows))]
        return cls(title, header, [[row[name] for name in header] for row in rows], caption)


def score_text(value: float) -> str:
    """Four decimals, or more where those would show a difference as none."""
    return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.6f}"


def headline_text(scores: Scores) -> str:
    return f"{scores.headline.title} {score_text(scores.of(scores.headline).mean)}"


def score_cells(scores: Scores) -> dict[str, str]:
    """A table's columns: the mean of each metric, and the headline's interval."""
    cells = {metric.title: metric.text(s.mean) if (s := scores.of(metric)) else ABSENT for metric in METRICS}
    return cells | {scores.headline.title: with_interval(scores.of(scores.headline))}


def over_limit_cell(count: int | None, samples: int) -> dict[str, str]:
    return {"Over the limit": ABSENT if count is None else f"{count} of {samples}"}


def pair_text(pair: PairScore) -> str:
    scored = (metric for metric in METRICS if pair.of(metric) is not None)
    return " · ".join(f"{metric.title} {metric.text(pair.of(metric))}{metric.unit}" for metric in scored)


def verdict(report: Report) -> str:
    if report.reference.failures:
        return f"Failed: the reference itself is broken ({'; '.join(report.reference.failures)})."
    passing = [candidate for candidate in report.candidates if candidate.passed]
    failing = [f"{c.name} ({'; '.join(c.failures)})" for c in report.candidates if not c.passed]
    gate = report.gates.text()
    opening = f"Failed: {', '.join(failing)}" if failing else f"Passed the gate ({gate})" if gate else "No gate was set"
    if not passing:
        return f"{opening}."
    # Without a gate, speed alone would recommend the coarsest candidate.
    if gate and all(candidate.speedup for candidate in passing):
        best, merit = max(passing, key=lambda c: c.speedup or 0), "fastest"
    else:
        best, merit = min(passing, key=lambda c: c.badness), "closest"
    among = (f" that passed ({gate})" if gate else " that passed") * bool(failing)
    role = "scores" if len(report.candidates) == 1 else f"is the {merit}{among}, with"
    facts = headline_text(best)
    if best.weight_bytes and report.reference.weight_bytes and best.speedup:
        share = best.weight_bytes / report.reference.weight_bytes
        facts += (
            f" at {share:.0%} of the size{_disk_mark(best, report.reference, share)} and {best.speedup:.2f}× the speed"
        )
        facts += _offload_mark(best, report.reference)
    return f"{opening}; {best.name} {role} {facts}."


def _disk_mark(model: ModelReport, reference: ModelReport, memory_share: float) -> str:
    """A file that dqc dequantizes is far smaller than its weights are in memory."""
    if not (model.disk_bytes and reference.disk_bytes):
        return ""
    share = model.disk_bytes / reference.disk_bytes
    return f" ({share:.0%} on disk)" if abs(share - memory_share) > NOTABLE_SHARE else ""


def _offload_mark(*models: ModelReport) -> str:
    runs = (run for model in models for run in (model.eager, model.compiled) if run)
    return " (offloaded)" if any(run.offload != "none" for run in runs) else ""


def method(report: Report) -> str:
    count = len(report.candidates[0].samples)
    text = f"{count} pair{'s' * (count != 1)} for each candidate"
    if report.dtype:
        text += f"{', compiled' * bool(report.reference.compiled)}, against {report.dtype} eager"
    if report.lpips and report.candidates[0].lpips:
        text += f". LPIPS ({report.lpips.network}) at {f'{report.lpips.size} px' if report.lpips.size else 'full size'}"
        text += "; lower is closer"
    if any(metric.is_of_sound and report.candidates[0].of(metric) for metric in METRICS):
        text += ". Sound is in dB; lower is closer"
    return f"{text}. Brackets hold the 95% interval of the mean."


def summary_table(report: Report) -> Table:
    def row(candidate: CandidateReport) -> dict[str, str]:
        metric, cells, speedup = report.headline, score_cells(candidate), candidate.speedup
        summary = candidate.of(metric)
        return {
            "Candidate": candidate.name,
            "Result": "pass" if candidate.passed else "FAIL",
            **over_limit_cell(candidate.over_limit, len(candidate.samples)),
            metric.title: cells.pop(metric.title),
            f"Worst {metric.title}": score_text(max(summary.min, summary.max, key=metric.badness)),
            **cells,
            "Weights": _size(candidate.weight_bytes, report.reference.weight_bytes),
            "On disk": _size(candidate.disk_bytes, report.reference.disk_bytes),
            "Its files": format_bytes(candidate.file_bytes) if candidate.file_bytes else ABSENT,
            "Speed": f"{speedup:.2f}×{_offload_mark(candidate, report.reference)}" if speedup else ABSENT,
            "Compiling × recipe": _gains(candidate),
        }

    return Table.of("Summary", list(map(row, report.candidates)), method(report))


def _gains(candidate: CandidateReport) -> str:
    """The reference's gain from compiling, and the candidate's over that compiled reference."""
    if not (candidate.speedup and candidate.speedup_over_compiled):
        return ABSENT
    return f"{candidate.speedup / candidate.speedup_over_compiled:.2f} × {candidate.speedup_over_compiled:.2f}"


def detail_tables(report: Report) -> list[Table]:
    makers = _sources_table, _paired_table, _runs_table, _stages_table, _latents_table
    return [table for make in makers if (table := make(report)).rows]


def layers_table(candidate: CandidateReport, count: int | None = TOP_LAYERS) -> Table:
    rows = [
        [layer.name, layer.method, "NaN" if layer.relative_l2 is None else f"{layer.relative_l2:.2%}"]
        for layer in candidate.layers[:count]
    ]
    caption = "Each layer's output against the unquantized layer's, on the same input. Try ignoring the first few."
    return Table(f"Error by layer: {candidate.name}", ["Layer", "Method", "Relative L2"], rows, caption)


def _sources_table(report: Report) -> Table:
    def entries() -> Iterator[tuple[str, Scores | None]]:
        yield "Baseline: the reference against itself", report.reference.against_itself
        yield "Baseline: the reference with another seed", report.reference.against_other_seed
        yield "reference: compile drift", report.reference.compile_drift
        for candidate in report.candidates:
            keys = candidate.recipe or {}
            speedups = [speedup.title for key, speedup in SPEEDUPS.items() if keys.get(key, "none") != "none"]
            yield f"{candidate.name}: {' and '.join(['quantization', *speedups])} error", candidate.quantization_error
            if candidate.compile_drift:
                yield f"{candidate.name}: compile drift", candidate.compile_drift
                yield f"{candidate.name}: total", candidate

    rows = [{"Cause": label, **score_cells(scores)} for label, scores in entries() if scores]
    caption = "The baselines show the scale: no change at all, and a different output for the same prompt."
    return Table.of("Where the difference comes from", rows, caption)


def _paired_table(report: Report) -> Table:
    def outcome(pair: PairedComparison) -> str:
        if pair.winner:
            return f"{pair.winner} is closer"
        enough = len(report.candidates[0].samples) >= MIN_INDEPENDENT
        return "no clear difference" if enough else f"needs {MIN_INDEPENDENT} samples"

    rows = [[f"{pair.first} − {pair.second}", with_interval(pair.difference), outcome(pair)] for pair in report.duels]
    header = ["Pair", f"{report.headline.title} difference", "Verdict"]
    return Table("Head to head", header, rows, "Paired sample by sample.")


def _runs_table(report: Report) -> Table:
    def row(label: str, run: Run, is_sound: bool) -> list[str]:
        return [
            label,
            f"{run.seconds:.3f} s" + f" (offload: {run.offload})" * (run.offload != "none") if is_sound else ABSENT,
            f"{run.compile_seconds:.1f} s, {run.graphs} graphs" if run.graphs else ABSENT,
            format_bytes(run.peak_memory_bytes),
            ", ".join(f"{count} × {kernel}" for kernel, count in run.kernels.items()) or "unquantized",
        ]

    rows = [row(*labelled) for labelled in _labelled_runs(report)]
    caption = "Latency is the median for one sample, after a warm-up. On a CPU, memory is the whole process's."
    return Table("Speed and memory", ["Run", "Latency", "Compiling", "Peak memory", "Kernels"], rows, caption)


def _stages_table(report: Report) -> Table:
    def cell(run: Run, stage: Stage) -> str:
        seconds = run.stage_seconds.get(stage)
        return ABSENT if seconds is None else f"{seconds:.3f} s ({seconds / run.seconds:.0%})"

    rows = [
        {"Run": label} | {stage.capitalize(): cell(run, stage) for stage in Stage}
        for label, run, is_sound in _labelled_runs(report)
        if is_sound and run.stage_seconds
    ]
    return Table.of("Where the time goes", rows, "The denoiser's time includes the scheduler's.")


def _labelled_runs(report: Report) -> Iterator[tuple[str, Run, bool]]:
    """Each with whether its outputs were sound. If not, its time means nothing."""
    models: list[tuple[str, ModelReport, bool]] = [("reference", report.reference, not report.reference.failures)]
    models += [(candidate.name, candidate, candidate.speedup is not None) for candidate in report.candidates]
    for name, model, is_sound in models:
        for mode, run in (("eager", model.eager), ("compiled", model.compiled)):
            if run:
                yield f"{name}, {mode}", run, is_sound


def _latents_table(report: Report) -> Table:
    rows = []
    for candidate in report.candidates:
        if candidate.trajectory and candidate.trajectory.free_running:
            last = candidate.trajectory.free_running[-1]
            rows.append([candidate.name, *([f"{value:.5g}" for _, value in last] if last else ["NaN"] * 5)])
    return Table("Latents after the last step", ["Candidate", "Relative L2", "Cosine", "MAE", "RMSE", "Max"], rows)


def with_interval(summary: Summary) -> str:
    return score_text(summary.mean) + (f" [{', '.join(map(score_text, summary.interval))}]" if summary.interval else "")


def _size(count: int | None, reference_count: int | None) -> str:
    if not (count and reference_count):
        return ABSENT
    return f"{format_bytes(count)} ({count / reference_count:.0%})"
