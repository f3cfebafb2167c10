"""Run a part as a process of its own, so that a crash, a hang or a poisoned CUDA context costs only that part."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec

from benchmarks.gpu_check.packages import PYPROJECT
from benchmarks.gpu_check.results import ROW_PREFIX, Results

# A part's exit status.
NO_GPU = 77
GPU_TESTS = (
    "tests/gpu",
    "tests/kernels/test_triton.py",
    "tests/kernels/test_quantizer.py",
    "tests/kernels/test_attention.py",
    "tests/kernels/test_convolution.py",
    "tests/kernels/test_fusion.py",
)
# Each takes a CUDA context of its own, of about half a gigabyte.
MOST_WORKERS = 12


def run_part(part: str, toy: bool, seconds: float, results: Results) -> bool:
    """False if there is no GPU."""
    results.set_status(part, "running")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.Popen(
        command_for(part, toy, seconds, results),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        cwd=PYPROJECT.parent,
        env=environment | ({"OMP_NUM_THREADS": "1"} if part == "tests" else {}),
        process_group=0,
    )
    reader = threading.Thread(target=_read, args=(process, part, results), daemon=True)
    reader.start()
    try:
        code = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        code = None
    finally:
        with suppress(ProcessLookupError):  # Test workers and compile workers would go on using the GPU.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    reader.join(timeout=5)
    results.set_status(part, _status(code, seconds, results.parts[part]["rows"]))
    return code != NO_GPU


def command_for(part: str, toy: bool, seconds: float, results: Results) -> list[str]:
    if part != "tests":
        return [
            sys.executable,
            "-m",
            "benchmarks.gpu_check.parts",
            part,
            str(int(toy)),
            str(seconds),
            str(results.folder),
        ]
    workers = 2 if toy else min(os.cpu_count() or 1, MOST_WORKERS)
    parallel = ["--numprocesses", str(workers), "--dist", "worksteal"] if find_spec("xdist") else []
    plugins = "-p", "no:cacheprovider", "-p", "benchmarks.gpu_check.outcomes"
    chosen = ["-k", "hides_no_nan"] if toy else []
    return [sys.executable, "-m", "pytest", "-v", "--tb=long", *plugins, *parallel, *chosen, *GPU_TESTS]


def _read(process: subprocess.Popen[str], part: str, results: Results) -> None:
    for line in process.stdout or ():
        if line.startswith(ROW_PREFIX) and line.endswith("}\n"):
            results.add(part, json.loads(line.removeprefix(ROW_PREFIX)))
        elif line.strip():
            results.log(line)


def _status(code: int | None, seconds: float, rows: list[dict[str, object]]) -> str:
    if code == NO_GPU:
        return "there is no GPU here; pass --toy to try the script on a CPU"
    if code is None:
        return f"stopped after {seconds:.0f} s; see log.txt"
    if failures := sum(bool(row.get("failure")) for row in rows):
        return f"{failures} failed; see log.txt"
    return f"failed with status {code}; see log.txt" if code else "ok"
