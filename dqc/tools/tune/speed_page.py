"""The tables and the plot of a tuning for speed."""

from __future__ import annotations

from dqc.speedups import SPEEDUPS
from dqc.tools.report import wording
from dqc.tools.report.plots import Plot, finish
from dqc.tools.report.wording import Table
from dqc.tools.tune.axes import metric_name, quality_axes, score_of
from dqc.tools.tune.schema import COMPILING, WEIGHTS, Speed, TimedPoint, Tuning


def summary_table(tuning: Tuning, speed: Speed) -> Table:
    def row(name: str, point: TimedPoint) -> list[str]:
        score = wording.with_interval(wording.headline_metric(point))
        time = f"{point.seconds:.3f} s" + " (offloaded)" * point.offloaded
        ratio = f"{speed.reference.seconds / point.seconds:.2f}×"
        return [name, str(point.computed_steps), time, ratio, score, f"{point.psnr.mean:.1f}"]

    rows = [row("reference, eager", speed.reference)]
    rows += [row(f"tuned: {speed.result.name}", speed.result)] * bool(speed.stages)
    rows += [row("baseline: just fewer steps", speed.fewer_steps)] if speed.fewer_steps else []
    header = ["Run", "Steps computed", "Time", "Speed", metric_name(tuning), "PSNR"]
    caption = (
        "On samples that the search never saw. Time is the median for one whole sample, from prompt to pixels. "
        "Brackets hold the 95% interval of the mean."
    )
    return Table("Summary", header, rows, caption)


def causes_table(tuning: Tuning, speed: Speed) -> Table:
    steps = f"{speed.result.computed_steps} of {speed.reference.computed_steps} steps"
    names = {COMPILING: "compiling the blocks", WEIGHTS: f"weights: {tuning.recipe.method}"}
    for key, setting in tuning.recipe.speedups.items():
        names[key] = f"{SPEEDUPS[key].title}: {steps if SPEEDUPS[key].skips_steps else setting}"
    rows = [
        [
            names[stage.cause],
            f"{before.seconds / stage.seconds:.2f}×",
            f"{speed.reference.seconds / stage.seconds:.2f}×",
            f"{score_of(stage) - score_of(before):+.5f}",
            wording.score_text(score_of(stage)),
        ]
        for before, stage in zip([speed.reference, *speed.stages], speed.stages, strict=False)
    ]
    header = ["Cause", "Its speed-up", "Speed so far", f"Its change in {metric_name(tuning)}", "Score so far"]
    return Table("Where the speed and the error come from", header, rows, "Each row adds to the one above it.")


def quality_against_speed(tuning: Tuning, speed: Speed) -> Plot:
    def place(point: TimedPoint) -> tuple[float, float]:
        return speed.reference.seconds / point.seconds, score_of(point)

    shown = [*speed.tried, speed.result, *filter(None, [speed.fewer_steps])]
    axes = quality_axes(tuning, "Speed (× the eager reference)", shown)
    for name in dict.fromkeys(point.name for point in speed.tried):
        own = sorted((point for point in speed.tried if point.name == name), key=lambda point: point.computed_steps)
        axes.plot(*zip(*map(place, own), strict=True), ".-", label=name)
    axes.plot(*place(speed.result), "*", markersize=12, label="the result, on unseen samples")
    if speed.fewer_steps:
        axes.plot(*place(speed.fewer_steps), "s", color="0.3", label=f"just {speed.fewer_steps.computed_steps} steps")
    caption = "Each line is one choice of weights and speed-ups, run eagerly with ever fewer steps computed."
    return finish(axes, "Quality against speed", caption)
