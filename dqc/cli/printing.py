"""Plans and reports, for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from dqc.io.sizes import format_bytes

if TYPE_CHECKING:
    from dqc.plan import LayerPlan, Plan
    from dqc.tools.report.schema import Report


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table, "")


def print_plan(console: Console, plan: Plan, every_layer: bool) -> None:
    groups: dict[tuple[str, ...], list[LayerPlan]] = {}
    for row in plan:
        key = (row.label, row.kernel, row.why)
        groups.setdefault((*key, row.full_name if every_layer else row.component), []).append(row)
    print_table(
        console,
        ["Layers", "Method", "Kernel", "Before", "After", "Why"],
        (
            [_names(rows), method, kernel, *_sizes(sum(r.source_bytes for r in rows), sum(r.bytes for r in rows)), why]
            for (method, kernel, why, _), rows in groups.items()
        ),
    )
    sizes = [(part.name or "model", part.source_bytes, part.bytes) for part in plan.components]
    sizes += [("total", plan.source_bytes, plan.bytes)] if len(sizes) > 1 else []
    print_table(
        console,
        ["Component", "Before", "After", "Share"],
        ([name, *_sizes(before, after), f"{after / max(before, 1):.0%}"] for name, before, after in sizes),
    )
    print_notes(console, plan.notes)


def print_report(console: Console, report: Report) -> None:
    from dqc.tools.report import wording

    table = wording.summary_table(report)
    print_table(console, table.header, table.rows)
    print_notes(console, report.notes)
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="bold yellow", soft_wrap=True)
    console.print(wording.verdict(report), style="bold", soft_wrap=True)


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(f"Note: {note}", style="dim", soft_wrap=True)


def _names(rows: list[LayerPlan]) -> str:
    return (
        rows[0].full_name if len(rows) == 1 else f"{len(rows)} like {re.sub(r'[.][0-9]+[.]', '.*.', rows[0].full_name)}"
    )


def _sizes(before: int, after: int) -> tuple[str, str]:
    return format_bytes(before), format_bytes(after)
