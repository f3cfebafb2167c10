"""The files of a tuning: the recipe, and its report as a page and as JSON beside it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dqc.errors import DqcError
from dqc.io.disk import require_room
from dqc.io.public import public_text, public_value
from dqc.io.publish import Staging, only_with_force, publish_files
from dqc.io.text import StrPath
from dqc.planning.recipe import RECIPE_SUFFIXES, Recipe
from dqc.tools.report.output import LEAST_ROOM, replaceable_files, write_index
from dqc.tools.tune import page
from dqc.tools.tune.schema import Tuning


def report_path(out: StrPath, suffix: str = ".html") -> Path:
    return Path(out).expanduser().with_suffix(f".report{suffix}")


@contextmanager
def work_folder(out: StrPath | None, force: bool, sources: tuple[Path, ...], is_writer: bool) -> Iterator[Path]:
    """It outlives an interruption, for the next run to resume from. What `publish` wrote appears as the block ends."""
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
        return
    path = Path(out).expanduser()
    if path.suffix.lower() not in RECIPE_SUFFIXES or path.is_dir():
        raise DqcError(f"{out} is no name for a recipe. Name a file that ends in .yaml or .json.")
    require_room(path.resolve().parent, LEAST_ROOM, out)
    with publish_files(path, partial(_earlier_tuning, path, force), sources, writes=is_writer) as staging:
        yield staging.work


def publish(tuning: Tuning, pairs: Sequence[page.Card], out: StrPath) -> None:
    path = Path(out).expanduser()
    staged = Staging.beside(path).folder / path.name
    verdict = page.verdict(tuning)
    # The recipe's own file must be able to find its calibration's pictures. The report gets mailed.
    recipe = Recipe.of(public_value(tuning.recipe.to_dict()))
    shown = tuning.model_copy(update={"recipe": recipe, "notes": list(map(public_text, tuning.notes))})
    report_path(staged).write_text(page.render(shown, recipe.to_yaml(verdict), pairs), encoding="utf-8")
    tuning.checksums = write_index(report_path(staged, ".json"), shown.to_dict(), [report_path(staged).name])
    tuning.recipe.save(staged, verdict)


def _earlier_tuning(path: Path, force: bool) -> list[str]:
    recipe, reports = only_with_force(path, force)(), [report_path(path), report_path(path, ".json")]
    if taken := [report for report in reports if report.exists()]:
        try:
            Tuning.load(reports[1])
        except DqcError:
            raise DqcError(f"{taken[0]} exists, and is not a report of dqc tune. Choose another name.") from None
        return [*recipe, *replaceable_files(reports[1], [report.name for report in reports])]
    return list(recipe)
