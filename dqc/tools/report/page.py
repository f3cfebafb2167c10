"""report.html: one file that needs nothing else to open."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from dqc.tools.report import pictures, wording
from dqc.tools.report.exhibits import Card
from dqc.tools.report.plots import plots
from dqc.tools.report.schema import Report, SampleReport

# The worst pairs get large copies and the rest small ones, which keeps 500 pairs to some tens of MB.
LARGE_PAIRS, LARGE_SIDE, SMALL_SIDE = 24, 768, 256
MAX_PAIRS = 1500
# For the clips of those worst pairs, together.
CLIP_BYTES = 30e6
TEMPLATES = Environment(loader=PackageLoader("dqc.tools.report"), autoescape=True, undefined=StrictUndefined)
TEMPLATES.filters["scores"] = wording.pair_text
TEMPLATES.globals.update(difference_range=pictures.DIFFERENCE_RANGE, spectrogram_db=pictures.SPECTROGRAM_DB)


def write_page(report: Report, folder: Path, path: Path) -> None:
    """`folder` holds the pictures. They are read one pair at a time while the page is written."""
    pairs = [(number, sample) for number, candidate in enumerate(report.candidates) for sample in candidate.samples]
    pairs.sort(key=lambda pair: report.gates.severity(pair[1]), reverse=True)
    page = TEMPLATES.get_template("report.html").stream(
        report=report,
        verdict=wording.verdict(report),
        summary=wording.summary_table(report),
        details=wording.detail_tables(report),
        layers=[wording.layers_table(candidate, None) for candidate in report.candidates if candidate.layers],
        plots=plots(report),
        cards=_cards(pairs[:MAX_PAIRS], folder),
        left_out=max(len(pairs) - MAX_PAIRS, 0),
        samples=[sample for _, sample in pairs],
    )
    page.dump(str(path), encoding="utf-8")


def _cards(pairs: list[tuple[int, SampleReport]], folder: Path) -> Iterator[tuple[int, Card]]:
    room = CLIP_BYTES
    for rank, (candidate, sample) in enumerate(pairs):
        side, clip_bytes = (LARGE_SIDE, room) if rank < LARGE_PAIRS else (SMALL_SIDE, 0)
        card = Card.of(sample, lambda path: (folder / path).read_bytes(), side, clip_bytes)
        room -= sum(map(len, card.clips))
        yield candidate, card
