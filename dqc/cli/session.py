"""What surrounds every command: quiet libraries, progress bars, and errors turned into exit statuses."""

from __future__ import annotations

import logging
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dqc.errors import DqcError, RunError, first_line
from dqc.io import progress
from dqc.io.public import without_secrets
from dqc.io.text import json_text

GATE_FAILED, BAD_INPUT, RUN_FAILED, INTERRUPTED = 1, 2, 3, 130
RESUMES = "Nothing was harmed, and the same command goes on from here."


@dataclass
class Session:
    as_json: bool
    stdout: TextIO

    def show(self, result: Any, for_people: Callable[[Console], None]) -> None:
        """Under `torchrun`, only the first rank speaks."""
        if os.environ.get("RANK", "0") != "0":
            return
        if self.as_json:
            self.stdout.write(json_text(result))
        else:
            # Markup is off so that names and prompts stay text; a pipe gets rows that are never wrapped.
            width = None if self.stdout.isatty() else 400
            for_people(Console(file=self.stdout, markup=False, emoji=False, highlight=False, width=width))


@contextmanager
def session(as_json: bool, debug: bool, after_interrupt: str = RESUMES) -> Iterator[Session]:
    current = Session(as_json, sys.stdout)
    try:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout(sys.stderr))  # Whatever a library prints stays out of the result.
            stack.enter_context(_logging(debug))
            if sys.stderr.isatty():
                stack.enter_context(progress.watched_by(_progress_bar))
            yield current
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        print(f"Interrupted. {after_interrupt}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if debug:
            print(without_secrets(traceback.format_exc()), file=sys.stderr)
        known = isinstance(error, DqcError)
        message = str(error) if known else f"{type(error).__name__}: {first_line(error)}. --debug shows where."
        print(f"Error: {without_secrets(message)}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT if known and not isinstance(error, RunError) else RUN_FAILED) from None


def command_line() -> str:
    from dqc.tools.runs.command import without_local_path

    return shlex.join(["dqc", *map(without_local_path, sys.argv[1:])])


@contextmanager
def _progress_bar(description: str, total: float) -> Iterator[progress.Advance]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description.strip(), total=total)
        yield lambda amount: bar.advance(task, amount)


class _Warnings(logging.Handler):
    """Each is shown once, since `compare` and `tune` load the same files many times."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            print(f"Warning: {without_secrets(message)}", file=sys.stderr)


@contextmanager
def _logging(debug: bool) -> Iterator[None]:
    ours, handler = logging.getLogger("dqc"), _Warnings()
    ours.addHandler(handler)
    try:
        with warnings.catch_warnings(action="default" if debug else "ignore"):
            if not debug:
                _quieten_libraries()
            yield
    finally:
        ours.removeHandler(handler)


def _quieten_libraries() -> None:
    """By their environment variables, since none of them is imported yet."""
    for name in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    os.environ.setdefault("TQDM_DISABLE", "1")
    if not sys.stderr.isatty():  # On a terminal, a download's progress is worth seeing.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in ("torchao", "torch.utils._pytree", "torch.utils.cpp_extension", "matplotlib"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
