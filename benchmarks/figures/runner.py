"""Measure every part, and write the page only if all of them ran."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import dqc
from benchmarks.figures.page import render
from benchmarks.figures.sections import Part
from benchmarks.table import RESULT_VARIABLE, Table
from dqc.backends import hardware
from dqc.errors import DqcError
from dqc.io.cache import Cache, Entry
from dqc.io.disk import write_atomically

ROOT = Path(__file__).parents[2]
# Beside dqc's own source, which every cache's key holds.
SOURCES = ("benchmarks", "training", "tests/support")
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Each needs up to 3 GB.
MOST_AT_ONCE = 4


def describe_machine(packages: Sequence[str]) -> str:
    try:
        versions = ", ".join(f"{package} {version(package)}" for package in packages)
    except PackageNotFoundError as error:
        raise DqcError(f"The page needs {error.name}, which is not installed. `make figures` installs it.") from None
    return f"{hardware.describe(torch.device('cpu'))}, with dqc {dqc.__version__}, {versions}"


def write_page(page: Path, sections: Mapping[str, Sequence[Part]], machine: str, work: Path) -> None:
    """`work` keeps each part's log, and its table until the page is written."""
    code = [path.read_text() for folder in SOURCES for path in sorted((ROOT / folder).rglob("*.py"))]
    entries = {part: Cache(work).entry(code, machine, str(part)) for parts in sections.values() for part in parts}
    remaining = [part for part, entry in entries.items() if entry.read_json() is None]
    work.mkdir(parents=True, exist_ok=True)
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), MOST_AT_ONCE))
    try:
        list(pool.map(lambda part: _measure(part, entries[part]), [part for part in remaining if not part.is_timed]))
    finally:
        pool.shutdown(cancel_futures=True)  # An interruption starts no more of them.
    for part in remaining:
        if part.is_timed:
            _measure(part, entries[part])
    results = {part: entry.read_json() for part, entry in entries.items()}
    if failures := [f"  {part}: {_log_of(entries[part])}" for part, result in results.items() if result is None]:
        raise DqcError("\n".join([f"{page} is unchanged, since these failed. The next run resumes.", *failures]))
    tables = {heading: [Table(**results[part]) for part in parts] for heading, parts in sections.items()}
    write_atomically(page, render(machine, tables))
    for entry in entries.values():
        entry.remove()


def _log_of(entry: Entry) -> Path:
    return entry.path.with_suffix(".log")


def _measure(part: Part, entry: Entry) -> None:
    """A part that fails leaves only its log."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, _log_of(entry).open("w") as log:
        result = Path(folder, "table.json")
        variables = os.environ | {RESULT_VARIABLE: str(result), "CUDA_VISIBLE_DEVICES": ""}
        if part.is_avx2:
            # Code that Inductor cached for wider vectors must not be taken up.
            variables |= AVX2 | {"TORCHINDUCTOR_CACHE_DIR": str(Path(folder, "inductor"))}
        if not part.is_timed:
            variables |= ONE_THREAD
        command = [sys.executable, "-m", *shlex.split(part.command)]
        status = subprocess.run(command, cwd=ROOT, env=variables, stdout=log, stderr=log).returncode
        is_done = status == 0 and result.exists()
        if is_done:
            entry.write(result.read_bytes())
    print(f"{time.perf_counter() - start:4.0f} s  {'done' if is_done else 'FAILED':6}  {part}", flush=True)
