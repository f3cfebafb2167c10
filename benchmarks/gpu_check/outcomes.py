"""A pytest plugin that reports each failure at once. pytest's own report comes last, and a time limit would lose it."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from benchmarks.gpu_check.results import send

_counts: Counter[str] = Counter()
# With pytest-xdist, the workers' reports reach the main process too.
_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _counts[report.outcome] += 1
    pytest_collectreport(report)


def pytest_collectreport(report: Any) -> None:
    if report.failed and not _IS_WORKER:
        print(f"\n{report.longreprtext}")
        errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        send({"test": report.nodeid, "failure": f"{errors[0] if errors else report.longreprtext:.200}"})


def pytest_unconfigure() -> None:
    if not _IS_WORKER:
        send({"test": ", ".join(f"{count} {outcome}" for outcome, count in _counts.items())})
