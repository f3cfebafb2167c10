"""A report's folder. An earlier report stays whole until the new one is complete, and no other file is replaced."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from dqc.checkpoint.manifest import checksums, refuse_changed, unchanged
from dqc.errors import DqcError
from dqc.io.disk import require_room
from dqc.io.public import public_text, public_value
from dqc.io.publish import Staging, publish_files, refuse_file_name, refuse_overlap
from dqc.io.text import StrPath, json_text, read_json_object
from dqc.tools.report.markdown import render_markdown
from dqc.tools.report.page import write_page
from dqc.tools.report.pictures import IMAGES
from dqc.tools.report.schema import REPORT_JSON, Report

REPORT_HTML, REPORT_MARKDOWN = "report.html", "report.md"
# To start with. Once a sample is made, its size says how much the run needs.
LEAST_ROOM = 50e6
CHECKSUMS = "checksums"


@dataclass(frozen=True)
class ReportFolder:
    # Survives an interruption, for the next run to resume from.
    work: Path
    # None: the caller wants no files.
    staged: Path | None = None

    def add_picture(self, path: str, content: bytes) -> None:
        if self.staged:
            (self.staged / path).parent.mkdir(parents=True, exist_ok=True)
            (self.staged / path).write_bytes(content)

    def write(self, report: Report) -> None:
        _make_public(report)
        if self.staged:
            report.files = Staging(self.staged).files
            write_page(report, self.staged, self.staged / REPORT_HTML)
            (self.staged / REPORT_MARKDOWN).write_text(render_markdown(report), encoding="utf-8")
            report.checksums = write_index(self.staged / REPORT_JSON, report.to_dict(), Staging(self.staged).files)


def write_index(path: Path, document: dict[str, Any], companions: list[str]) -> dict[str, str]:
    """Write a report's JSON with the checksums of its files and of its own content, and return those."""
    listed = checksums(path.parent, companions) | {path.name: _content_checksum(document)}
    path.write_text(json_text(document | {CHECKSUMS: listed}))
    return listed


def replaceable_files(index: Path, pages: Collection[str]) -> set[str]:
    """Those of the report that `index` describes. It is refused if any may have been edited."""
    if not (listed := read_json_object(index).get(CHECKSUMS)):
        raise DqcError(
            f"{index} has no checksums, so dqc cannot tell that report's files from yours. "
            "Move or delete the report, or choose another output."
        )
    refuse_changed(index.parent, {*listed, *pages}, intact := intact_files(index))
    return intact


def intact_files(index: Path) -> set[str]:
    """Those of a report that are as they were written."""
    document = read_json_object(index, is_bounded=False)
    listed = document.get(CHECKSUMS) or {}
    intact = unchanged(index.parent, listed)
    if listed.get(index.name) == _content_checksum(document):
        intact.add(index.name)
    return intact


def _content_checksum(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != CHECKSUMS}
    return xxhash.xxh3_128_hexdigest(json_text(content).encode())


def _make_public(report: Report) -> None:
    """The fields that can quote a path. Names and the command have none from the start."""
    report.notes, report.warnings = list(map(public_text, report.notes)), list(map(public_text, report.warnings))
    for candidate in report.candidates:
        candidate.recipe = public_value(candidate.recipe)
    for model in (report.reference, *report.candidates):
        if model.compiled:
            model.compiled.fallbacks = {block: public_text(why) for block, why in model.compiled.fallbacks.items()}


@contextmanager
def report_folder(out: StrPath | None, inputs: tuple[Path, ...], is_writer: bool = True) -> Iterator[ReportFolder]:
    """Under `torchrun` every rank keeps its work here, and one of them is the writer."""
    if out is None:
        with tempfile.TemporaryDirectory() as work:
            yield ReportFolder(Path(work))
        return
    path = Path(out).expanduser().resolve()
    if path.is_file():
        raise DqcError(f"{path} is a file. Name a folder for the report.")
    refuse_file_name(path, (".html", ".json", ".md"), "Name a folder for the report.")
    refuse_overlap(path / IMAGES, inputs)
    require_room(path, LEAST_ROOM, out)
    earlier = partial(_earlier_report, path)
    with publish_files(path / REPORT_JSON, earlier, inputs, is_index=True, writes=is_writer) as staging:
        yield ReportFolder(staging.work, staging.folder)


def _earlier_report(folder: Path) -> set[str]:
    pages = {REPORT_HTML, REPORT_MARKDOWN, REPORT_JSON}
    try:
        Report.load(folder)
    except DqcError:
        if taken := sorted(name for name in pages if (folder / name).exists()):
            raise DqcError(
                f"{folder / taken[0]} exists, and is not part of a dqc report. Choose another folder."
            ) from None
        return set()
    return replaceable_files(folder / REPORT_JSON, pages)
