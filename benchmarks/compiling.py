"""Seconds until an INT8 FLUX has run once: compiled whole, block by block, and from dqc's cache."""

from __future__ import annotations

import os
import tempfile
import time

import torch

import dqc
from benchmarks.process import in_new_process
from benchmarks.table import Table, run
from dqc.tools.bench.workloads import ARCHITECTURES

WAYS = {"whole": "Whole", "regional": "Block by block", "warm": "From `cache=`"}


def measure(way: str, blocks: int, folder: str) -> float:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/{way}"
    workload = ARCHITECTURES["flux-tiny"].build("flux-tiny", torch.device("cpu"), torch.float32, blocks)
    dqc.quantize(workload.model, "int8")
    # Once for each machine, Inductor probes the processor and compiles its headers. No way can avoid that.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    start = time.perf_counter()
    if way == "whole":
        workload.model.compile(dynamic=True)
    else:
        dqc.compile_blocks(workload.model, cache=f"{folder}/cache")
    with torch.no_grad():
        workload.forward(workload.model, torch.float32)()
    return time.perf_counter() - start


def compiling(blocks: int = 12, whole: bool = True) -> Table:
    """Compiling whole takes most of the time."""
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for way, name in WAYS.items():
            if whole or way != "whole":
                rows[name] = {"Seconds": f"{in_new_process(measure, way, blocks, folder):.1f}"}
    method = (
        f"Until an `int8` FLUX of {blocks} small blocks has run once, in a new process with an empty Inductor folder."
    )
    return Table(method=method, subject="Compiled", rows=rows)


if __name__ == "__main__":
    run(compiling)
