"""The page's charts, as SVG. They use no pyplot, whose state is global."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dqc.tools.report.schema import Report

PLOT_INCHES, LEGEND_ROW_INCHES = (5.4, 3.3), 0.17


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    uri: str


def plots(report: Report) -> Iterator[Plot]:
    if any(candidate.speedup for candidate in report.candidates):
        yield _quality_against_speed(report)
    if report.reference.weight_bytes:
        yield _quality_against_size(report)
    if any(candidate.trajectory for candidate in report.candidates):
        yield _trajectories(report)
    if any(sample.frames for sample in report.candidates[0].samples):
        yield _frames(report)


def new_axes(x_label: str, y_label: str) -> Any:
    axes = Figure(figsize=PLOT_INCHES, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def finish(axes: Any, title: str, caption: str) -> Plot:
    legend = axes.figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    axes.figure.set_figheight(PLOT_INCHES[1] + LEGEND_ROW_INCHES * math.ceil(len(legend.get_texts()) / 2))
    for text in legend.get_texts():
        text.set_parse_math(False)  # A name with dollar signs is not a formula.
    file = io.BytesIO()
    # Text stays text, for the browser to draw: its fonts have the scripts that matplotlib's lack, and warns of.
    with warnings.catch_warnings(action="ignore"), rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(file, format="svg", metadata={"Date": None})
    return Plot(title, caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def _label(name: str) -> str:
    return f" {name if len(name) <= 32 else '…' + name[-31:]}"  # The space keeps a leading _ from hiding it.


def _quality_against_speed(report: Report) -> Plot:
    reference, speeds = report.reference, [candidate.speedup for candidate in report.candidates]
    axes = _quality_axes(report, "Speed (× the eager reference)", speeds, 1)
    if reference.eager and reference.compiled and reference.compile_drift:
        point = reference.eager.seconds / reference.compiled.seconds, reference.compile_drift.of(report.headline).mean
        axes.plot(*point, "s", color="0.3", fillstyle="none", label=" reference, compiled")
    return finish(axes, "Quality against speed", "Bars are 95% intervals; a cross marks a candidate that failed.")


def _quality_against_size(report: Report) -> Plot:
    sizes = [candidate.weight_bytes and candidate.weight_bytes / 1e6 for candidate in report.candidates]
    axes = _quality_axes(report, "Weights (MB)", sizes, (report.reference.weight_bytes or 0) / 1e6)
    return finish(axes, "Quality against size", "The weights of the whole pipeline.")


def _quality_axes(report: Report, x_label: str, places: Sequence[float | None], reference_place: float) -> Any:
    axes = new_axes(x_label, report.headline.title)
    for number, (candidate, x) in enumerate(zip(report.candidates, places, strict=True)):
        if x is not None:
            score = candidate.of(report.headline)
            axes.plot(x, score.mean, "o" if candidate.passed else "X", color=f"C{number}", label=_label(candidate.name))
            if score.interval:
                axes.vlines(x, *score.interval, color=f"C{number}")
    axes.plot(reference_place, report.headline.ideal, "s", color="0.3", label=" reference")
    if (gate := report.gates.limits.get(report.headline)) is not None:
        axes.axhline(gate, color="0.4", linestyle=":", label=" gate")
    return axes


def _trajectories(report: Report) -> Plot:
    axes = new_axes("Step", "Relative L2 of the latents")
    for number, candidate in enumerate(report.candidates):
        if trajectory := candidate.trajectory:
            for steps, style, label in (
                (trajectory.free_running, "-", _label(candidate.name)),
                (trajectory.forced, ":", None),
            ):
                errors = [step.relative_l2 if step else math.nan for step in steps]
                axes.plot(range(1, len(steps) + 1), errors, style, marker=".", color=f"C{number}", label=label)
    if any(value > 0 for line in axes.lines for value in line.get_ydata()):
        axes.set_yscale("log", nonpositive="mask")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = "Solid: running freely, so errors add up. Dotted: each step starts from the reference's latents."
    return finish(axes, "Trajectories", caption)


def _frames(report: Report) -> Plot:
    axes = new_axes("Frame", report.headline.title)
    for number, candidate in enumerate(report.candidates):
        by_frame = zip(*(sample.frames for sample in candidate.samples if sample.frames), strict=False)
        means = [sum(frame.of(report.headline) for frame in frames) / len(frames) for frames in by_frame]
        axes.plot(means, marker=".", color=f"C{number}", label=_label(candidate.name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(axes, "Frame by frame", "The mean over all samples.")
