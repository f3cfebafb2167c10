"""What a benchmark returns, and the command line that prints it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import typer
from pydantic import BaseModel

# It names a file that gets the table as JSON. Peers print what they like, so the page cannot read the output.
RESULT_VARIABLE = "BENCHMARK_RESULT"


class Table(BaseModel):
    # How the figures were taken, in a sentence or two.
    method: str
    # The heading over the rows' names.
    subject: str
    # Row -> column -> cell.
    rows: dict[str, dict[str, str]]

    def joined(self, other: Table) -> Table:
        """Both tables' cells, by row and column. A sentence that both have is said once."""
        rows = {name: self.rows.get(name, {}) | other.rows.get(name, {}) for name in self.rows | other.rows}
        sentences = (sentence for table in (self, other) for sentence in re.split(r"(?<=\.) ", table.method))
        method = " ".join(dict.fromkeys(sentences))
        return Table(method=method, subject=self.subject, rows=rows)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for cells in self.rows.values() for column in cells))
        lines = [_line(self.subject, *columns), "|---" * (1 + len(columns)) + "|"]
        lines += [_line(name, *(cells.get(column, "") for column in columns)) for name, cells in self.rows.items()]
        return "\n".join([self.method, "", *lines])


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def run(*benchmarks: Callable[..., Table]) -> None:
    """A benchmark's parameters are its options. Where there are several benchmarks, each is a subcommand."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=len(benchmarks) > 1)
    for benchmark in benchmarks:
        app.command()(_command(benchmark))
    app()


def _command(benchmark: Callable[..., Table]) -> Callable[..., None]:
    @functools.wraps(benchmark)
    def command(**options: object) -> None:
        table = benchmark(**options)
        print(table.markdown())
        if path := os.environ.get(RESULT_VARIABLE):
            Path(path).write_text(table.model_dump_json(), encoding="utf-8")

    return command
