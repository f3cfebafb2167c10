"""A tuning in words, tables and a plot, for the terminal and for its page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dqc.generation.sampling import Sample
from dqc.io.sizes import format_bytes
from dqc.speedups import SPEEDUPS
from dqc.tools.metrics.base import Metric
from dqc.tools.report import wording
from dqc.tools.report.exhibits import Card, exhibit, files_of, input_files
from dqc.tools.report.page import CLIP_BYTES, TEMPLATES
from dqc.tools.report.plots import Plot, finish, new_axes
from dqc.tools.report.wording import Table
from dqc.tools.runs.model_run import ModelRun
from dqc.tools.tune.schema import COMPILING, DECODER, WEIGHTS, Point, Speed, TimedPoint, Tuning
from dqc.tools.tune.task import Task

MOST_PAIRS, SIDE = 6, 512


def worst_pairs(task: Task, run: ModelRun, samples: Sequence[Sample]) -> list[Card]:
    """Every rank must call it, since each holds the outputs of its own samples."""
    point, pairs = task.score(run, samples)
    scores, gates = dict(zip(samples, pairs, strict=True)), task.gates.with_defaults(point)
    worst = sorted(samples, key=lambda sample: gates.severity(scores[sample]), reverse=True)[:MOST_PAIRS]

    def card(sample: Sample) -> Card:
        expected, actual = (side.served(sample).output() for side in (task.reference, run))
        shown, files = exhibit(scores[sample], ("reference", "tuned"), (expected, actual), sample.prompt, sample.seed)
        inputs = input_files(sample.index, run.input_pictures(sample))
        shown.inputs = list(inputs)
        files |= files_of("reference", expected) | inputs
        return Card.of(shown, files.__getitem__, SIDE, CLIP_BYTES / MOST_PAIRS)

    shares = task.ranks.collect({s.index: card(s) for s in task.ranks.share(samples) if s in worst})
    cards = {index: found for share in shares for index, found in share.items()}
    return [cards[sample.index] for sample in worst if sample.index in cards]


def render(tuning: Tuning, recipe: str, pairs: Sequence[Card]) -> str:
    summary, *details = tables(tuning, None)
    return TEMPLATES.get_template("tuning.html").render(
        tuning=tuning,
        verdict=verdict(tuning),
        summary=summary,
        details=details,
        plot=_quality_against_speed(tuning, tuning.speed) if tuning.speed else _quality_against_size(tuning),
        recipe=recipe,
        pairs=pairs,
    )


def verdict(tuning: Tuning) -> str:
    point, gate = tuning.confirmed, tuning.gates.text()
    met = f"Met the budget ({gate}):" if gate else "Met the budget:"
    opening = met if tuning.passed else f"Missed the budget ({'; '.join(tuning.failures)}). The closest:"
    metric = _budgeted(tuning)
    score = f"{metric.title} {metric.text(point.of(metric).mean)}{metric.unit} on {point.samples} unseen samples"
    if not (speed := tuning.speed):
        return f"{opening} {score}, at {format_bytes(point.weight_bytes)}, with {point.raised_layers} layers promoted."
    if not speed.stages:
        return (
            "Nothing within the budget is faster than the model as it is on this device, so the recipe changes nothing."
        )
    mark = " (offloaded)" * (speed.reference.offloaded or speed.result.offloaded)
    return f"{opening} {speed.speedup:.2f}× the speed{mark} with {speed.result.name}, at {score}."


def tables(tuning: Tuning, most_layers: int | None = wording.TOP_LAYERS) -> list[Table]:
    """The summary comes first."""
    speed = tuning.speed
    first = [_speed_table(speed), _causes_table(tuning, speed)] if speed else [_size_table(tuning)]
    return [table for table in (*first, _layers_table(tuning, most_layers)) if table.rows]


def _size_table(tuning: Tuning) -> Table:
    def row(name: str, point: Point) -> dict[str, str]:
        size = f"{format_bytes(point.weight_bytes)} ({point.weight_bytes / tuning.reference_bytes:.0%})"
        return {
            "Recipe": name,
            **wording.score_cells(point),
            **wording.over_limit_cell(point.over_limit, point.samples),
            "Weights": size,
            "Layers promoted": str(point.raised_layers),
        }

    caption = "On samples that the search never saw. Brackets hold the 95% interval of the mean."
    return Table.of("Summary", [row("base", tuning.base), row("tuned", tuning.confirmed)], caption)


def _speed_table(speed: Speed) -> Table:
    def row(name: str, point: TimedPoint) -> dict[str, str]:
        return {
            "Run": name,
            "Steps computed": str(point.computed_steps),
            "Time": f"{point.seconds:.3f} s" + " (offloaded)" * point.offloaded,
            "Speed": f"{speed.reference.seconds / point.seconds:.2f}×",
            **wording.score_cells(point),
            **wording.over_limit_cell(point.over_limit, point.samples),
        }

    rows = [row("reference, eager", speed.reference)]
    rows += [row(f"tuned: {speed.result.name}", speed.result)] * bool(speed.stages)
    rows += [row("baseline: just fewer steps", speed.fewer_steps)] if speed.fewer_steps else []
    caption = (
        "On samples that the search never saw. Time is the median for one whole sample, from prompt to pixels. "
        "Brackets hold the 95% interval of the mean."
    )
    return Table.of("Summary", rows, caption)


def _causes_table(tuning: Tuning, speed: Speed) -> Table:
    steps = f"{speed.result.computed_steps} of {speed.reference.computed_steps} steps"
    names = {COMPILING: "compiling the blocks", WEIGHTS: f"weights: {tuning.recipe.method}", DECODER: "the decoder"}
    for key, setting in tuning.recipe.speedups.items():
        names[key] = f"{SPEEDUPS[key].title}: {steps if SPEEDUPS[key].skips_steps else _setting_text(setting)}"
    rows = [
        [
            names[stage.cause],
            f"{before.seconds / stage.seconds:.2f}×",
            f"{speed.reference.seconds / stage.seconds:.2f}×",
            f"{_score(stage) - _score(before):+.5f}",
            wording.score_text(_score(stage)),
        ]
        for before, stage in zip([speed.reference, *speed.stages], speed.stages, strict=False)
    ]
    header = ["Cause", "Its speed-up", "Speed so far", f"Its change in {speed.result.headline.title}", "Score so far"]
    return Table("Where the speed and the error come from", header, rows, "Each row adds to the one above it.")


def _setting_text(setting: Any) -> str:
    if isinstance(setting, dict):
        return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in setting.items())
    return str(setting)


def _layers_table(tuning: Tuning, count: int | None) -> Table:
    rows = [
        [
            layer.name,
            layer.before,
            layer.after,
            f"{layer.share_before:.2%}",
            f"{layer.share_after:.2%}",
            "−" * (layer.added_bytes < 0) + format_bytes(abs(layer.added_bytes)),
        ]
        for layer in tuning.raised[:count]
    ]
    caption = (
        "The best value first. A layer's share is of the squared error that the base recipe causes in the denoiser's "
        "output, as a backward pass estimates it."
    )
    header = ["Layer", "From", "To", "Share of the error", "Left", "Cost"]
    return Table("Why each layer was changed", header, rows, caption)


def _quality_against_size(tuning: Tuning) -> Plot:
    def place(point: Point) -> tuple[float, float]:
        return point.weight_bytes / 1e6, point.of(_budgeted(tuning)).mean

    axes = _quality_axes(tuning, "Weights (MB)", tuning.frontier)
    axes.plot(*zip(*map(place, tuning.frontier), strict=True), ".-", label="recipes that the search tried")
    axes.plot(*place(tuning.confirmed), "*", markersize=12, label="the result, on unseen samples")
    if tuning.max_bytes is not None:
        axes.axvline(tuning.max_bytes / 1e6, color="0.4", linestyle="--", label="size limit")
    return finish(axes, "Quality against size", "Each point promotes the layers of the one before it, and some more.")


def _quality_against_speed(tuning: Tuning, speed: Speed) -> Plot:
    def place(point: TimedPoint) -> tuple[float, float]:
        return speed.reference.seconds / point.seconds, point.of(_budgeted(tuning)).mean

    shown = [*speed.tried, speed.result, *filter(None, [speed.fewer_steps])]
    axes = _quality_axes(tuning, "Speed (× the eager reference)", shown)
    for name in dict.fromkeys(point.name for point in speed.tried):
        own = sorted((point for point in speed.tried if point.name == name), key=lambda point: point.computed_steps)
        axes.plot(*zip(*map(place, own), strict=True), ".-", label=name)
    axes.plot(*place(speed.result), "*", markersize=12, label="the result, on unseen samples")
    if speed.fewer_steps:
        axes.plot(*place(speed.fewer_steps), "s", color="0.3", label=f"just {speed.fewer_steps.computed_steps} steps")
    caption = "Each line is one choice of weights and speed-ups, run eagerly with ever fewer steps computed."
    return finish(axes, "Quality against speed", caption)


def _quality_axes(tuning: Tuning, x_label: str, points: Sequence[Point]) -> Any:
    metric = _budgeted(tuning)
    axes = new_axes(x_label, metric.title)
    if (limit := tuning.gates.limits.get(metric)) is not None:
        axes.axhline(limit, color="0.4", linestyle=":", label="budget")
    if metric.is_distance and all(point.of(metric).mean > 0 for point in points):
        axes.set_yscale("log", nonpositive="mask")
    return axes


def _budgeted(tuning: Tuning) -> Metric:
    """The score that the user set a limit on."""
    return next(iter(tuning.gates.limits), tuning.confirmed.headline)


def _score(point: Point) -> float:
    return point.of(point.headline).mean
