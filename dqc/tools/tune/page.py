"""A tuning in words, tables and a plot, for the terminal and for its page."""

from __future__ import annotations

from dqc.io.sizes import format_bytes
from dqc.tools.report import wording
from dqc.tools.report.page import TEMPLATES
from dqc.tools.report.plots import Plot, finish, new_axes
from dqc.tools.report.wording import Table
from dqc.tools.tune.schema import Point, Tuning


def render(tuning: Tuning, recipe: str) -> str:
    return TEMPLATES.get_template("tuning.html").render(
        tuning=tuning,
        verdict=verdict(tuning),
        summary=summary_table(tuning),
        layers=layers_table(tuning, None),
        plot=_frontier(tuning),
        recipe=recipe,
    )


def verdict(tuning: Tuning) -> str:
    point = tuning.confirmed
    opening = "Met the budget:" if tuning.passed else f"Missed the budget ({'; '.join(tuning.failures)}). The closest:"
    return (
        f"{opening} {_metric(tuning)} {wording.score_text(wording.headline_metric(point).mean)} on {point.samples} "
        f"unseen samples, at {format_bytes(point.weight_bytes)}, with {point.raised_layers} layers raised."
    )


def summary_table(tuning: Tuning) -> Table:
    def row(name: str, point: Point) -> list[str]:
        size = f"{format_bytes(point.weight_bytes)} ({point.weight_bytes / tuning.reference_bytes:.0%})"
        score = wording.with_interval(wording.headline_metric(point))
        return [name, score, f"{point.ssim.mean:.4f}", f"{point.psnr.mean:.1f}", size, str(point.raised_layers)]

    header = ["Recipe", _metric(tuning), "SSIM", "PSNR", "Weights", "Layers raised"]
    caption = "On samples that the search never saw. Brackets hold the 95% interval of the mean."
    return Table("Summary", header, [row("base", tuning.base), row("tuned", tuning.confirmed)], caption)


def layers_table(tuning: Tuning, count: int | None = wording.TOP_LAYERS) -> Table:
    rows = [
        [
            layer.name,
            layer.before,
            layer.after,
            f"{layer.share_before:.2%}",
            f"{layer.share_after:.2%}",
            format_bytes(layer.added_bytes),
        ]
        for layer in tuning.raised[:count]
    ]
    caption = (
        "The best value first. A layer's share is of the squared error that the base recipe causes in the denoiser's "
        "output, as a backward pass estimates it."
    )
    header = ["Layer", "From", "To", "Share of the error", "Left", "Cost"]
    return Table("Why each layer was raised", header, rows, caption)


def _metric(tuning: Tuning) -> str:
    return "LPIPS" if tuning.lpips else "SSIM"


def _frontier(tuning: Tuning) -> Plot:
    def place(point: Point) -> tuple[float, float]:
        return point.weight_bytes / 1e6, wording.headline_metric(point).mean

    axes = new_axes("Weights (MB)", _metric(tuning))
    axes.plot(*zip(*map(place, tuning.frontier), strict=True), ".-", label="recipes that the search tried")
    axes.plot(*place(tuning.confirmed), "*", markersize=12, label="the result, on unseen samples")
    if (limit := tuning.gates.max_lpips if tuning.lpips else tuning.gates.min_ssim) is not None:
        axes.axhline(limit, color="0.4", linestyle=":", label="budget")
    if tuning.max_bytes is not None:
        axes.axvline(tuning.max_bytes / 1e6, color="0.4", linestyle="--", label="size limit")
    if tuning.lpips and all(place(point)[1] > 0 for point in tuning.frontier):
        axes.set_yscale("log", nonpositive="mask")
    return finish(axes, "Size against quality", "Each point raises the layers of the one before it, and some more.")
