"""A tuning in words, tables and a plot, for the terminal and for its page."""

from __future__ import annotations

from collections.abc import Sequence

from dqc.io.sizes import format_bytes
from dqc.tools.report import pictures, wording
from dqc.tools.report.page import TEMPLATES
from dqc.tools.report.plots import Plot, finish
from dqc.tools.report.wording import Table
from dqc.tools.tune import speed_page
from dqc.tools.tune.axes import metric_name, quality_axes, score_of
from dqc.tools.tune.gallery import Pair
from dqc.tools.tune.schema import Point, Tuning


def render(tuning: Tuning, recipe: str, pairs: Sequence[Pair]) -> str:
    summary, *details = tables(tuning, None)
    return TEMPLATES.get_template("tuning.html").render(
        tuning=tuning,
        verdict=verdict(tuning),
        summary=summary,
        details=details,
        plot=speed_page.quality_against_speed(tuning, tuning.speed) if tuning.speed else _quality_against_size(tuning),
        recipe=recipe,
        pairs=pairs,
        difference_range=pictures.DIFFERENCE_RANGE,
    )


def verdict(tuning: Tuning) -> str:
    point, gate = tuning.confirmed, wording.gate_text(tuning.gates)
    met = f"Met the budget ({gate}):" if gate else "Met the budget:"
    opening = met if tuning.passed else f"Missed the budget ({'; '.join(tuning.failures)}). The closest:"
    score = f"{metric_name(tuning)} {wording.score_text(score_of(point))} on {point.samples} unseen samples"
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
    if speed := tuning.speed:
        first = [speed_page.summary_table(tuning, speed), speed_page.causes_table(tuning, speed)]
    else:
        first = [_summary_table(tuning)]
    return [table for table in (*first, _layers_table(tuning, most_layers)) if table.rows]


def _summary_table(tuning: Tuning) -> Table:
    def row(name: str, point: Point) -> list[str]:
        size = f"{format_bytes(point.weight_bytes)} ({point.weight_bytes / tuning.reference_bytes:.0%})"
        score = wording.with_interval(wording.headline_metric(point))
        return [name, score, f"{point.ssim.mean:.4f}", f"{point.psnr.mean:.1f}", size, str(point.raised_layers)]

    header = ["Recipe", metric_name(tuning), "SSIM", "PSNR", "Weights", "Layers promoted"]
    caption = "On samples that the search never saw. Brackets hold the 95% interval of the mean."
    return Table("Summary", header, [row("base", tuning.base), row("tuned", tuning.confirmed)], caption)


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
        return point.weight_bytes / 1e6, score_of(point)

    axes = quality_axes(tuning, "Weights (MB)", tuning.frontier)
    axes.plot(*zip(*map(place, tuning.frontier), strict=True), ".-", label="recipes that the search tried")
    axes.plot(*place(tuning.confirmed), "*", markersize=12, label="the result, on unseen samples")
    if tuning.max_bytes is not None:
        axes.axvline(tuning.max_bytes / 1e6, color="0.4", linestyle="--", label="size limit")
    return finish(axes, "Quality against size", "Each point promotes the layers of the one before it, and some more.")
