"""Seconds until a 12-block INT8 FLUX has run once: compiled whole, block by block, and from dqc's cache.

Each is a new process with an empty Inductor folder, as on a new machine.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time

import torch

import dqc
from dqc.tools.bench.workloads import ARCHITECTURES

WAYS = ("whole", "regional", "warm")


def measure(way: str, cache: str) -> float:
    workload = ARCHITECTURES["flux-tiny"].build("flux-tiny", torch.device("cpu"), torch.float32, blocks=12)
    dqc.quantize(workload.model, "int8")
    # Once for each machine, Inductor probes the processor and compiles its headers. No way can avoid that.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    start = time.perf_counter()
    if way == "whole":
        workload.model.compile(dynamic=True)
    else:
        dqc.compile_blocks(workload.model, cache=cache)
    with torch.no_grad():
        workload.forward(workload.model, torch.float32)()
    return time.perf_counter() - start


def main() -> None:
    if len(sys.argv) > 1:
        print(measure(*sys.argv[1:]))
        return
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for way in WAYS:
            command = [sys.executable, "-m", "benchmarks.compiling", way, f"{folder}/cache"]
            environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{way}"}
            seconds[way] = float(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])
            print(f"{way:9} {seconds[way]:6.1f} s", flush=True)
    whole, regional, warm = seconds.values()
    print(f"Regional is {whole / regional:.1f}× quicker than whole, and warm {regional / warm:.1f}× quicker than cold.")


if __name__ == "__main__":
    main()
