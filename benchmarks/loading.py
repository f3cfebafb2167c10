"""Time and memory to quantize a FLUX to INT8, beside SDNQ and torchao if they are installed.

Imports and the first build of dqc's CPU kernels are left out of every figure.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
from diffusers import FluxTransformer2DModel, TorchAoConfig

import dqc
from benchmarks.process import in_new_process
from benchmarks.scale import write_source
from benchmarks.table import Table, run
from dqc.kernels.cpu import library
from dqc.loading.file_to_file import quantize_files
from dqc.tools.memory import PeakMemory


def dqc_quantize(source: Path, out: Path) -> object:
    return quantize_files(source, dqc.Recipe.of("int8"), out, device="cpu")


def dqc_load(source: Path, out: Path) -> object:
    return dqc.load(source, "int8")


def sdnq(source: Path, out: Path) -> object:
    return _through_diffusers(source, out, import_module("sdnq").SDNQConfig(weights_dtype="int8"))


def torchao(source: Path, out: Path) -> object:
    config = import_module("torchao.quantization").Int8WeightOnlyConfig(version=2)
    return _through_diffusers(source, out, TorchAoConfig(config))


def _through_diffusers(source: Path, out: Path, config: object) -> object:
    model = FluxTransformer2DModel.from_pretrained(source, dtype=torch.bfloat16, quantization_config=config)
    model.save_pretrained(out)
    return model


# Name -> the package, and the call.
TOOLS: dict[str, tuple[str, Callable[[Path, Path], object]]] = {
    "`dqc quantize`": ("dqc", dqc_quantize),
    "`dqc.load`, into memory": ("dqc", dqc_load),
    "SDNQ": ("sdnq", sdnq),
    "torchao": ("torchao", torchao),
}


def measure(tool: str, source: Path) -> tuple[float, int]:
    """Seconds, and bytes of memory."""
    package, quantize = TOOLS[tool]
    import_module(package)
    library.obstacle()
    os.sync()  # No tool pays for flushing another's files.
    with tempfile.TemporaryDirectory() as folder, PeakMemory(torch.device("cpu"), anonymous=True) as peak:
        start = time.perf_counter()
        result = quantize(source, Path(folder, "out"))
        seconds = time.perf_counter() - start
    del result  # It counts toward the peak.
    return seconds, peak.bytes - peak.start


def loading(dual: int = 2, single: int = 4, rounds: int = 3) -> Table:
    """The model has FLUX.1's width, and so many blocks of each kind."""
    runs: dict[str, list[tuple[float, int]]] = {tool: [] for tool, (package, _) in TOOLS.items() if find_spec(package)}
    with tempfile.TemporaryDirectory() as folder:
        write_source(Path(folder), dual, single)
        source = Path(folder, "source")
        size = sum(len(path.read_bytes()) for path in source.iterdir())  # Every tool then reads the page cache.
        for _ in range(rounds):
            for tool, results in runs.items():
                results.append(in_new_process(measure, tool, source))
    rows = {}
    for tool, results in runs.items():
        seconds, peak = map(median, zip(*results, strict=True))
        rows[tool] = {"Seconds": f"{seconds:.1f}", "Peak MB": f"{peak / 1e6:,.0f}"}
    method = (
        f"A random FLUX of {size / 1e9:.1f} GB to INT8, from file to file, "
        f"{'once' if rounds == 1 else f'as the median of {rounds} runs'}. Memory leaves out imports and mapped files."
    )
    return Table(method=method, subject="Tool", rows=rows)


if __name__ == "__main__":
    run(loading)
