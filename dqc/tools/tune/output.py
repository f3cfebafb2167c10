"""The files of a tuning: the recipe, and its report as a page and as JSON beside it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from dqc.errors import DqcError, RunError
from dqc.io.publish import only_writer, refuse_overlap, require_room, write_atomically
from dqc.io.text import StrPath, json_text
from dqc.planning.recipe import RECIPE_SUFFIXES
from dqc.tools.report.output import LEAST_ROOM
from dqc.tools.tune import page
from dqc.tools.tune.schema import Tuning


def report_path(out: StrPath, suffix: str = ".html") -> Path:
    return Path(out).expanduser().with_suffix(f".report{suffix}")


@contextmanager
def work_folder(out: StrPath | None, force: bool, source: Path, is_writer: bool) -> Iterator[Path]:
    """It lies beside the recipe, and outlives an interruption, for the next run to resume from."""
    if out is None:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
        return
    path = Path(out).expanduser().resolve()
    if path.suffix.lower() not in RECIPE_SUFFIXES or path.is_dir():
        raise DqcError(f"{out} is no name for a recipe. Name a file that ends in .yaml or .json.")
    refuse_overlap(path, (source,))
    if path.exists() and not force:
        raise DqcError(f"{out} exists. Pass --force (force=True) to replace it, or choose another name.")
    work = path.with_name(f".{path.name}.work")
    with ExitStack() as stack:
        try:
            if is_writer:
                stack.enter_context(only_writer(path))
            require_room(path.parent, LEAST_ROOM, out)
            yield work
        except OSError as error:
            raise RunError(f"Could not write {path}: {error}. Mend that and run again; the work resumes.") from error
        shutil.rmtree(work, ignore_errors=True)


def publish(tuning: Tuning, out: StrPath) -> None:
    """The recipe goes last, so that a rerun after any failure needs no --force."""
    path = Path(out).expanduser()
    text = json_text(tuning.recipe.to_dict()) if path.suffix.lower() == ".json" else recipe_text(tuning)
    write_atomically(report_path(out), page.render(tuning, recipe_text(tuning)))
    write_atomically(report_path(out, ".json"), json_text(tuning.to_dict()))
    write_atomically(path, text)


def recipe_text(tuning: Tuning) -> str:
    keys = tuning.recipe.to_dict()
    overrides = keys.pop("overrides", {})
    lines = [f"# {page.verdict(tuning)}", yaml.safe_dump(keys, sort_keys=False, allow_unicode=True).rstrip()]
    lines += ["overrides:"] * bool(overrides)
    for pattern, setting in overrides.items():  # A line each.
        entry = {pattern: setting["method"] if len(setting) == 1 else setting}
        lines.append(
            "  " + yaml.safe_dump(entry, default_flow_style=True, sort_keys=False, width=1 << 20).strip()[1:-1]
        )
    return "\n".join(lines) + "\n"
