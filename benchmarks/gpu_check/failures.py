"""One contender's failure is a result, and must not cost the others theirs."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.gpu_check.results import Row
from dqc.errors import first_line


@contextmanager
def noting_failure(row: Row, column: str = "failure") -> Iterator[None]:
    """The row gets the error's first line, and the log its whole traceback."""
    try:
        yield
    except Exception as error:  # Drivers and compilers raise anything.
        print(f"While measuring {row}:", flush=True)
        traceback.print_exc()
        row[column] = f"{type(error).__name__}: {first_line(error):.200}"
