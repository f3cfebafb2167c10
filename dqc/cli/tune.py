"""dqc tune"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer import Option

from dqc.cli import options
from dqc.cli.printing import print_notes, print_table
from dqc.cli.session import GATE_FAILED, session
from dqc.io.words import Goal
from dqc.tools.metrics.scores import Gates


@options.with_flags(*options.SCORED_RUN)
def tune(
    model: options.Model,
    out: Annotated[Path, Option("--out", "-o", metavar="RECIPE", help="The recipe's file. Its report goes beside it.")],
    goal: Annotated[
        str, Option(metavar=Goal.choices(), help="The smallest recipe in the budget, or the fastest.")
    ] = "size",
    method: options.Method = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A recipe to start from.")] = None,
    weight_only: options.WeightOnly = False,
    attention: Annotated[str | None, Option(metavar="MODE", help="Fix it: int8, fp8 or none.")] = None,
    step_cache: Annotated[str | None, Option(metavar="SHARE", help="Fix it: 0.5, a list, or none.")] = None,
    compile: Annotated[bool, Option("--compile", help="For speed: time compiled blocks.")] = False,
    fused: Annotated[bool, Option("--fused", help="Treat Q, K and V alike, for servers that fuse them.")] = False,
    force: options.Force = False,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Of all the pipeline's weights: 9GB.", rich_help_panel=Gates.heading)
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **flags: Any,
) -> None:
    """Find the smallest or the fastest recipe within a quality budget, or the most faithful one within a size."""
    with session(as_json, debug) as current:
        base = None
        if method or recipe or weight_only:
            base = options.recipe_from_flags(method, recipe, None, activations="none" if weight_only else None)
        from dqc.tools.tune import output, page, run

        tuning = run.tune(
            model,
            base,
            goal=goal,
            max_size=max_size,
            fused=fused,
            compile=compile,
            attention=attention,
            step_cache=step_cache,
            out=out,
            force=force,
            **options.python_keywords(flags),
        )

        def for_people(console: Console) -> None:
            for table in reversed(page.tables(tuning)):
                print_table(console, table.header, table.rows)
            print_notes(console, tuning.notes)
            console.print(page.verdict(tuning), style="bold", soft_wrap=True)
            console.print(f"Recipe: {out}\nReport: {output.report_path(out)}", soft_wrap=True)

        current.show(tuning.to_dict(), for_people)
        if not tuning.passed:
            raise typer.Exit(GATE_FAILED)
