"""A report's folder. An earlier report stays whole until the new one is complete; other files are left alone."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dqc.errors import DqcError
from dqc.io.disk import require_room
from dqc.io.publish import Staging, publish_files, refuse_overlap
from dqc.io.text import StrPath, json_text
from dqc.tools.report.markdown import render_markdown
from dqc.tools.report.page import write_page
from dqc.tools.report.pictures import IMAGES, PICTURE_PATH
from dqc.tools.report.schema import REPORT_JSON, Report

REPORT_HTML, REPORT_MARKDOWN = "report.html", "report.md"
# To start with. Once a sample is made, its size says how much the run needs.
LEAST_ROOM = 50e6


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
        if self.staged:
            report.files = Staging(self.staged).files
            write_page(report, self.staged, self.staged / REPORT_HTML)
            (self.staged / REPORT_MARKDOWN).write_text(render_markdown(report), encoding="utf-8")
            (self.staged / REPORT_JSON).write_text(json_text(report.to_dict()))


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
    refuse_overlap(path / IMAGES, inputs)
    require_room(path, LEAST_ROOM, out)
    earlier = partial(_earlier_report, path)
    with publish_files(path / REPORT_JSON, earlier, inputs, is_index=True, writes=is_writer) as staging:
        yield ReportFolder(staging.work, staging.folder)


def _earlier_report(folder: Path) -> set[str]:
    pages = {REPORT_HTML, REPORT_MARKDOWN, REPORT_JSON}
    try:
        report = Report.load(folder)
    except DqcError:
        if taken := sorted(name for name in pages if (folder / name).exists()):
            raise DqcError(
                f"{folder / taken[0]} exists, and is not part of a dqc report. Choose another folder."
            ) from None
        return set()
    if not report.files and (folder / IMAGES).exists():
        raise DqcError(
            f"The report in {folder} does not list its pictures, so dqc cannot tell them from yours. "
            f"Remove {folder / IMAGES}, or choose another folder."
        )
    return pages | {name for name in report.files if PICTURE_PATH.fullmatch(name)}
