"""python -m benchmarks.gpu_cost [--block NAME]... [--method NAME]... [--card 90|89|100|120]... [--json]"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

Row = dict[str, Any]

BLOCKS = ("single", "double", "qwen-image", "wan")
CARDS = (90, 89, 100, 120)
USUAL_CARDS = CARDS[:2]
WORKERS = min(os.cpu_count() or 1, 4)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Launches, memory traffic and instructions of compiled blocks.")
    add = parser.add_argument
    add("--block", nargs="+", action="extend", choices=BLOCKS, help="single and double are FLUX's; default: all")
    add("--method", nargs="+", action="extend", help="bf16, torchao-fp8, torchao-int8, a dqc method or a recipe file")
    add("--card", nargs="+", action="extend", type=int, choices=CARDS, help="compute capability; default: 90 and 89")
    add("--traffic-only", action="store_true", help="skip the machine code: no spills and no instructions")
    add("--workers", type=int, default=WORKERS, help="processes, of about 1 GB each")
    add("--kernels", action="store_true", help="list each launch under its block")
    add("--json", action="store_true", help="print everything as JSON")
    options = parser.parse_args(arguments)
    has_torchao = find_spec("torchao") is not None
    methods = options.method or ["bf16", "fp8", "int8", *(["torchao-fp8"] if has_torchao else [])]
    if not has_torchao and not options.method:
        print("torchao is not installed, so it is left out.", file=sys.stderr)

    rows = []
    cases = list(itertools.product(options.block or BLOCKS, methods))
    for row in _measure_all(options.card or USUAL_CARDS, cases, not options.traffic_only, options.workers):
        rows.append(row)
        print(*_lines(row, options.kernels), sep="\n", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps({"torch": version("torch"), "triton": version("triton"), "blocks": rows}, indent=1))


def _measure_all(cards: Sequence[int], cases: list[tuple[str, str]], machine_code: bool, workers: int) -> Iterator[Row]:
    """torch remembers the card that it has met, so each card gets processes of its own."""
    from benchmarks.gpu_cost.measure import measure
    from dqc.errors import DqcError

    for card in cards:
        # Nothing has touched CUDA or started a thread yet, and a fork saves each worker the imports.
        with ProcessPoolExecutor(min(max(workers, 1), len(cases)), multiprocessing.get_context("fork")) as pool:
            try:
                for future in [pool.submit(measure, *case, card, machine_code) for case in cases]:
                    yield future.result()
            except DqcError as error:
                pool.shutdown(cancel_futures=True)
                sys.exit(f"Error: {error}")


def _lines(row: Row, with_kernels: bool) -> Iterator[str]:
    def machine_code(own: Row) -> str:
        spilled, instructions = own["spilled_bytes"], own["instructions_per_value"]
        text = "" if spilled is None else f"  {spilled:4} B spilled"
        return text if instructions is None else f"{text}  {instructions:5.1f} instructions a value"

    yield (
        f"{row['block']:16} {row['method']:13} {row['launches']:3} launches  {row['megabytes']:8.1f} MB"
        f"{machine_code(row)}"
    )
    for kernel in row["kernels"] if with_kernels else ():
        traffic = "   matmul  " if kernel["is_matmul"] else f"{kernel['megabytes']:8.1f} MB"
        yield f"    {kernel['name']:40.40}  {traffic}{machine_code(kernel)}"


if __name__ == "__main__":
    main()
