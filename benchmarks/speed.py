"""`dqc bench` on a narrow FLUX, beside torchao and SDNQ if they are installed."""

from __future__ import annotations

from dataclasses import replace

import dqc
from benchmarks.table import Table, run
from dqc.tools.bench.run import bench, installed_peers
from dqc.tools.bench.workloads import ARCHITECTURES

METHODS = ("int8", "w4a8", "fp8")
NAMES = {"float32": "FP32", "bfloat16": "BF16", "torchao int8": "torchao INT8", "sdnq int8": "SDNQ INT8"}


def speed(shape: str = "flux-small", rounds: int = 5) -> Table:
    """Peers are timed in INT8 alone: a CPU has no FP8 for them to use."""
    recipes = {method: dqc.Recipe.of(method) for method in METHODS}
    peers = [replace(peer, methods=("int8",)) for peer in installed_peers()]
    result = bench(shape, recipes, device="cpu", peers=peers, rounds=rounds)
    rows = {}
    for row in result.rows:
        if row.failure:
            raise RuntimeError(f"{row.name} failed. {row.failure}")
        name = NAMES.get(row.name, f"`{row.name.removeprefix('dqc ')}`")
        rows[name] = {"Speed": f"{row.speedup['float32']:.2f}×", "MB": f"{row.weight_bytes / 1e6:.0f}"}
    architecture = ARCHITECTURES[shape]
    method = (
        f"One eager forward of `dqc bench {shape}`, on {architecture.side**2 + architecture.text} tokens. "
        f"Each is the median of {rounds} turns with FP32."
    )
    return Table(method=method, subject="Weights", rows=rows)


if __name__ == "__main__":
    run(speed)
