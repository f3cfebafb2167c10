"""report.md, short enough for a pull request: the verdict and one table, with the rest folded away."""

from __future__ import annotations

from collections.abc import Iterator

from dqc.io import markdown
from dqc.io.markdown import entities, plain
from dqc.tools.report import wording
from dqc.tools.report.schema import Report

WORST_PAIRS = 3
PROMPT_EXCERPT = 120


def render_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"## dqc: {plain(report.model)}"
    yield f"**{plain(wording.verdict(report))}**"
    yield from (f"> **Warning:** {plain(warning)}" for warning in report.warnings)
    yield from _table(wording.summary_table(report))
    if report.notes:
        yield "\n".join(f"- {plain(note)}" for note in report.notes)
    layers = [wording.layers_table(candidate, 5) for candidate in report.candidates if candidate.layers]
    for table in (*wording.detail_tables(report), _worst_pairs(report), *layers):
        yield from _folded(table.title, *_table(table))
    environment = "; ".join(f"{name} {value}" for name, value in report.environment.items())
    yield from _folded("Repeat this run", markdown.fenced(f"{report.command}\n"), plain(environment))


def _worst_pairs(report: Report) -> wording.Table:
    rows = [
        [
            candidate.name,
            (sample.prompt or wording.ABSENT)[:PROMPT_EXCERPT],
            wording.ABSENT if sample.seed is None else str(sample.seed),
            sample.fault or wording.pair_text(sample),
        ]
        for candidate in report.candidates
        for sample in sorted(candidate.samples, key=report.gates.severity, reverse=True)[:WORST_PAIRS]
    ]
    return wording.Table("Worst pairs", ["Candidate", "Prompt", "Seed", "Scores"], rows)


def _folded(title: str, *blocks: str) -> Iterator[str]:
    yield f"<details><summary>{entities(title, '[&<>]')}</summary>"
    yield from blocks
    yield "</details>"


def _table(table: wording.Table) -> Iterator[str]:
    yield markdown.table(table.header, table.rows)
    if table.caption:
        yield table.caption
