"""A report's folder. An earlier report stays whole until the new one is complete; other files are left alone."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dqc.errors import DqcError, RunError
from dqc.io.publish import only_writer, refuse_overlap, require_room, write_atomically
from dqc.io.text import StrPath, json_text
from dqc.tools.report.markdown import render_markdown
from dqc.tools.report.page import write_page
from dqc.tools.report.pictures import IMAGES
from dqc.tools.report.schema import REPORT_JSON, Report

REPORT_HTML, REPORT_MARKDOWN = "report.html", "report.md"
# The JSON goes last: its presence says that the others belong to it.
PARTS = (IMAGES, REPORT_HTML, REPORT_MARKDOWN, REPORT_JSON)
WORK = ".dqc-work"
# To start with. Once a sample is made, its size says how much the run needs.
LEAST_ROOM = 50e6


@dataclass(frozen=True)
class ReportFolder:
    # None: the caller wants no files.
    out: Path | None
    # Survives an interruption, for the next run to resume from.
    work: Path

    @property
    def _staging(self) -> Path:
        return self.work / "report"

    def add_picture(self, path: str, content: bytes) -> None:
        if self.out:
            (self._staging / path).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / path).write_bytes(content)

    def publish(self, report: Report) -> None:
        if not self.out:
            return
        write_page(report, self._staging, self._staging / REPORT_HTML)
        (self._staging / REPORT_MARKDOWN).write_text(render_markdown(report), encoding="utf-8")
        write_atomically(self._staging / REPORT_JSON, json_text(report.to_dict()))
        try:
            self.move_into_place()
        finally:
            self.move_into_place()  # Even after Ctrl-C, the folder must not hold parts of two reports.

    def move_into_place(self) -> None:
        """A few renames, which the next run finishes if this one is killed among them."""
        if not (self.out and (self._staging / REPORT_JSON).exists()):
            return
        (self.out / REPORT_JSON).unlink(missing_ok=True)
        if (self._staging / IMAGES).exists() and (self.out / IMAGES).exists():
            (self.out / IMAGES).rename(self._staging / "earlier")
        for part in PARTS:
            if (self._staging / part).exists():
                (self._staging / part).replace(self.out / part)


@contextmanager
def report_folder(out: StrPath | None, inputs: tuple[Path, ...], is_writer: bool = True) -> Iterator[ReportFolder]:
    """Under `torchrun` every rank keeps its work here, and one of them is the writer."""
    if out is None:
        with tempfile.TemporaryDirectory() as work:
            yield ReportFolder(None, Path(work))
        return
    path = Path(out).expanduser().resolve()
    folder = ReportFolder(path, path / WORK)
    refuse_overlap(path, inputs, may_hold_them=True)
    for part in PARTS:
        refuse_overlap(path / part, inputs)
    with ExitStack() as stack:
        try:
            if is_writer:
                stack.enter_context(only_writer(path))
                folder.move_into_place()
                _refuse_strangers(path)
                require_room(path, LEAST_ROOM, out)
                shutil.rmtree(folder._staging, ignore_errors=True)
            yield folder
        except OSError as error:
            raise RunError(f"Could not write {path}: {error}. Mend that and run again; the work resumes.") from error
        shutil.rmtree(folder.work, ignore_errors=True)


def _refuse_strangers(path: Path) -> None:
    if path.is_file():
        raise DqcError(f"{path} is a file. Name a folder for the report.")
    taken = [part for part in PARTS if (path / part).exists()]
    with suppress(DqcError):
        Report.load(path)
        return
    if taken:
        raise DqcError(f"{path / taken[0]} exists, and is not part of a dqc report. Choose another folder.")
