"""report.md, short enough for a pull request: the verdict and one table, with the rest folded away."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dqc.tools.report import wording
from dqc.tools.report.schema import Report

WORST_PAIRS = 3
PROMPT_EXCERPT = 120


def render_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"## dqc: {_text(report.model)}"
    yield f"**{_text(wording.verdict(report))}**"
    yield from (f"> **Warning:** {_text(warning)}" for warning in report.warnings)
    yield from _table(wording.summary_table(report))
    if report.notes:
        yield "\n".join(f"- {_text(note)}" for note in report.notes)
    layers = [wording.layers_table(candidate, 5) for candidate in report.candidates if candidate.layers]
    for table in (*wording.detail_tables(report), _worst_pairs(report), *layers):
        yield from _folded(table.title, *_table(table))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", report.command))])
    environment = "; ".join(f"{name} {value}" for name, value in report.environment.items())
    yield from _folded("Repeat this run", f"{fence}\n{report.command}\n{fence}", _text(environment))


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
    yield f"<details><summary>{_entities(title, '[&<>]')}</summary>"
    yield from blocks
    yield "</details>"


def _table(table: wording.Table) -> Iterator[str]:
    rows = [list(map(_text, table.header)), ["---"] * len(table.header), *(list(map(_text, r)) for r in table.rows)]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if table.caption:
        yield table.caption


def _text(text: str) -> str:
    """Names and prompts must not become markup, links or mentions."""
    return _entities(text, r"[&<>|*`\\~$@#]|\](?=\()|(?<!\w)_|_(?!\w)")


def _entities(text: str, pattern: str) -> str:
    return re.sub(pattern, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
