"""Test and time dqc on this machine's GPU, within 8 minutes and with no network.

Each part is a process of its own with a time limit, so that a crash or a hang costs only that part.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch.nn import functional as F

from dqc import Recipe
from dqc.backends import BACKENDS, Problem
from dqc.backends.check import Trial
from dqc.backends.hardware import best_device, describe
from dqc.cli.printing import print_table
from dqc.errors import first_line
from dqc.io.text import json_text
from dqc.quant_methods import METHODS, spec_for
from dqc.tools.bench.peers import installed_peers
from dqc.tools.bench.run import bench
from dqc.tools.bench.timing import time_in_turns

Row = dict[str, Any]
# Seconds. What a part leaves unused goes to the next.
BUDGETS = {"tests": 110, "matmuls": 90, "fp8": 135, "int8": 125}
# (tokens, outputs, inputs)
SHAPES = {
    "FLUX attention": (4608, 3072, 3072),
    "FLUX single out": (4608, 3072, 15360),
    "FLUX modulation": (1, 18432, 3072),
    "Qwen-Image MLP": (6889, 12288, 3072),
    "Wan 14B MLP": (32760, 13824, 5120),
}
TOY_SHAPES = {"toy": (24, 48, 64), "toy modulation": (1, 48, 64)}
# A busy CPU takes longer to compile a toy than a GPU's host takes for the real thing.
TOY_PATIENCE = 4
BLOCKS = 12
# On an H100: over BF16 eager, and over torchao compiled.
EAGER_TARGET, COMPILED_TARGET, TORCHAO_TARGET = 1.2, 2.3, 1.1


def matmuls(toy: bool) -> Iterator[Row]:
    device, dtype = best_device(), torch.bfloat16
    for method in METHODS:
        for shape, (rows, channels, columns) in (TOY_SHAPES if toy else SHAPES).items():
            spec = spec_for(method, "none" if rows == 1 else None)
            problem = Problem(spec, channels, columns, dtype, device, few_rows=rows == 1)
            x, dense = (torch.randn(count, columns, device=device, dtype=dtype) for count in (rows, channels))
            operands, trial = (
                (x, spec.activations, spec.weights.quantize(dense), dense[:, 0].clone()),
                Trial.of(problem),
            )
            for name, backend in BACKENDS.items():
                if name == "reference" or backend.refusal(problem):
                    continue
                row: Row = {"shape": shape, "method": spec.label, "backend": name, "failure": trial.fault(backend)}
                if not row["failure"]:
                    calls = {"bf16": partial(F.linear, x, dense, operands[3]), name: partial(backend.linear, *operands)}
                    time_in_turns(calls, device, rounds=1)
                    theirs, ours = (timing.seconds for timing in time_in_turns(calls, device, 3, calls=5).values())
                    row |= {"ms": ours * 1e3, "× BF16": theirs / ours}
                yield row


def model(method: str, toy: bool, seconds: float) -> Iterator[Row]:
    result = bench(
        "flux-tiny" if toy else "flux",
        {method: Recipe.of(method)},
        dtype=torch.bfloat16,
        compile=not toy or method == "int8",
        peers=[peer for peer in installed_peers() if peer.package == "torchao"],
        fp32=False,
        blocks=None if toy else BLOCKS,
        deadline=time.monotonic() + 0.7 * seconds,
    )
    speedups = {row.name: row.speedup.get("bfloat16") for row in result.rows}
    torchao = speedups.get(f"torchao {method}, compiled") or 0
    targets = {f"dqc {method}": EAGER_TARGET, f"dqc {method}, compiled": max(COMPILED_TARGET, TORCHAO_TARGET * torchao)}
    for row in result.rows:
        yield {
            "contender": row.name,
            "failure": row.failure,
            "ms": row.timing and row.timing.seconds * 1e3,
            "× BF16": speedups[row.name],
            "H100 target": targets.get(row.name),
            "error %": row.relative_error and row.relative_error * 100,
            "first call s": row.first_call_seconds,
            "kernels": ", ".join(row.kernels),
        }


def run_part(part: str, toy: bool, seconds: float, out: Path) -> Row:
    if part == "tests":
        chosen = ["tests/gpu", "tests/kernels/test_triton.py", *(["-k", "hides_no_nan"] if toy else [])]
        command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *chosen]
    else:
        command = ["-m", "benchmarks.gpu_check", "--part", part, "--seconds", str(seconds), *(["--toy"] if toy else [])]
    log = out / f"{part}.log"
    with log.open("w") as file:
        try:
            environment = os.environ | {"HF_HUB_OFFLINE": "1"}
            done = subprocess.run(
                [sys.executable, *command], stdout=file, stderr=file, env=environment, timeout=seconds
            )
            status = "ok" if done.returncode == 0 else f"failed with status {done.returncode}"
        except subprocess.TimeoutExpired:
            status = f"stopped after {seconds:.0f} s"
    lines = log.read_text().splitlines()
    rows = [json.loads(line.removeprefix("ROW ")) for line in lines if line.startswith("ROW ") and line.endswith("}")]
    if any(row["failure"] and not row.get("contender", "").startswith("torchao") for row in rows):
        status = "a contender failed"
    last = "" if rows or not lines else first_line(Exception(lines[-1]))
    return {"status": status, "last line": last, "rows": rows}


def show(console: Console, part: str, result: Row) -> None:
    def cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value or "")

    console.print(f"{part}: {result['status']}. {result['last line']}")
    if header := list(dict.fromkeys(key for row in result["rows"] for key in row)):
        print_table(console, header, ([cell(row.get(key)) for key in header] for row in result["rows"]))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.part:
        rows = matmuls(options.toy) if options.part == "matmuls" else model(options.part, options.toy, options.seconds)
        for row in rows:
            print("ROW", json.dumps(row), flush=True)
        return 0
    if not (options.toy or torch.cuda.is_available()):
        parser.error("there is no GPU here; pass --toy to try the script on a CPU")
    options.out.mkdir(parents=True, exist_ok=True)
    console = Console(markup=False, highlight=False, width=200, record=True)
    results: Row = {"hardware": describe(best_device()), "torch": torch.__version__, "parts": {}}
    console.print(f"{results['hardware']}, torch {results['torch']}")
    deadline = time.monotonic()
    for part in options.only:
        # Fewer parts share the same 8 minutes.
        deadline += (
            (TOY_PATIENCE if options.toy else 1)
            * BUDGETS[part]
            * sum(BUDGETS.values())
            / sum(BUDGETS[name] for name in options.only)
        )
        results["parts"][part] = run_part(part, options.toy, deadline - time.monotonic(), options.out)
        show(console, part, results["parts"][part])
        (options.out / "results.json").write_text(json_text(results))
        (options.out / "results.txt").write_text(console.export_text(clear=False))
    return any(result["status"] != "ok" for result in results["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
