"""dqc compare"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer import Argument, Option

from dqc.cli import options
from dqc.cli.printing import print_report
from dqc.cli.session import GATE_FAILED, Session, session
from dqc.errors import DqcError
from dqc.tools.runs.options import TIMEOUT, SamplingOptions

if TYPE_CHECKING:
    from dqc.tools.report.schema import Report

GENERATING = ("prompts", "lora", "components", "config", "dtype", "backend", *dict(SamplingOptions()))


@options.with_flags(*options.SCORED_RUN)
def compare(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder, or a folder of pictures.")],
    candidates: Annotated[
        list[str], Argument(metavar="CANDIDATE...", help="Methods, recipe files, checkpoints or http://HOST:PORT.")
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The report's folder.")],
    compile: Annotated[bool, Option("--compile", help="Also run each model compiled, and judge that.")] = False,
    compile_fallback: Annotated[
        bool, Option("--compile-fallback", help="Run blocks that fail to compile eagerly.")
    ] = False,
    probes: Annotated[int, Option(metavar="N", help="Samples that also get trajectories and baselines.")] = 4,
    cache: Annotated[bool, Option(help="Keep and reuse the reference's outputs.")] = True,
    timeout: Annotated[float, Option(metavar="SECONDS", help="For each picture from a server.")] = TIMEOUT,
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Open a candidate's .bin files, which can run code.")
    ] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **flags: Any,
) -> None:
    """Generate with a model and with each candidate, and report how far the pictures moved."""
    with session(as_json, debug) as current:
        keywords = options.python_keywords(flags)
        from dqc.tools.compare import folders, run

        if not folders.holds_pictures(model):
            compiling = {"compile": compile or compile_fallback, "compile_fallback": compile_fallback}
            running = {"probes": probes, "cache": cache, "timeout": timeout, "allow_pickle": allow_pickle}
            report = run.compare(model, candidates, out=out, **running, **compiling, **keywords)
        elif compile or compile_fallback or any(keywords[name] for name in GENERATING):
            raise DqcError(f"{model} holds pictures, so nothing is generated. Leave out the flags for that.")
        else:
            taken = keywords.keys() & inspect.signature(folders.compare_folders).parameters
            report = folders.compare_folders(model, candidates, out=out, **{name: keywords[name] for name in taken})
        conclude(current, report, out)


def conclude(current: Session, report: Report, out: Path) -> None:
    def for_people(console: Console) -> None:
        print_report(console, report)
        console.print(f"Report: {out / 'report.html'}", soft_wrap=True)

    current.show(report.to_dict(), for_people)
    if not report.passed:
        raise typer.Exit(GATE_FAILED)
