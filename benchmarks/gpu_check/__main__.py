"""The command. It imports neither dqc nor torch, so that it can say what they lack."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from benchmarks import gpu_check
from benchmarks.gpu_check import packages
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.runner import run_part

# Each part's share of the time, the most telling first. What a part leaves unused goes to the next.
SHARES = {
    "fp8": 140, "attention": 55, "wan": 60, "sparse": 60, "int8": 75, "tests": 95, "kernels": 55, "trellis": 35,
    "decoder": 50, "offload": 20, "more": 25,
}  # fmt: skip


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=gpu_check.__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"), help="the folder for the results")
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES), help="these parts, in this order")
    parser.add_argument("--minutes", type=float, default=9, help="for all the parts together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run")
    options = parser.parse_args(arguments)
    missing = packages.missing()
    for name, needed_by in missing.items():
        print(f"Missing: {name}, for {needed_by}.", file=sys.stderr)
    if essential := [name for name in missing if name in packages.ESSENTIAL]:
        print(f"The check cannot start without {', '.join(essential)}.", file=sys.stderr)
        print(f"Install what is missing: pip install {' '.join(missing)}", file=sys.stderr)
        return 2
    results, deadline = Results(options.out, missing), time.monotonic()
    for part in options.only:
        deadline += 60 * options.minutes * SHARES[part] / sum(SHARES[name] for name in options.only)
        if not run_part(part, options.toy, deadline - time.monotonic(), results):
            return 2
    print(f"\n{results.text()}\nAll of it is in {options.out}.")
    return int(not results.all_ok)


if __name__ == "__main__":
    sys.exit(main())
