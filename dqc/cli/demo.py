"""dqc demo"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from dqc.cli import options
from dqc.cli.compare import conclude
from dqc.cli.session import command_line, session


def demo(
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="For its checkpoint and report.")] = Path(
        "out/demo"
    ),
    compile: Annotated[bool, Option(help="Also run the models compiled.")] = True,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Quantize, speed up and compare a toy FLUX that ships with dqc. It needs no network."""
    with session(as_json, debug) as current:
        from dqc.tools.demo import REPORT, run_demo, sources_of_speed

        report = run_demo(out, compile, command_line())
        report.notes.append(sources_of_speed(report))
        conclude(current, report, out / REPORT)
