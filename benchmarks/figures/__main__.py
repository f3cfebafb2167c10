"""python -m benchmarks.figures"""

from __future__ import annotations

import sys

import typer

from benchmarks.figures.runner import ROOT, describe_machine, write_page
from benchmarks.figures.sections import PACKAGES, SECTIONS
from dqc.errors import DqcError


def main() -> None:
    """Measure everything on docs/figures.md, and write it. Keep the machine idle meanwhile.

    A run that was interrupted resumes, unless the code, the machine or a package has changed. Logs go to out/figures.
    """
    try:
        write_page(ROOT / "docs/figures.md", SECTIONS, describe_machine(PACKAGES), ROOT / "out/figures")
    except DqcError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
