"""Time and memory to quantize a 2.5 GB FLUX to INT8, beside SDNQ and torchao if they are installed.

Each run is a new process. Imports and the first build of dqc's CPU kernels are left out of every figure.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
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
from dqc.kernels.cpu import library
from dqc.loading.file_to_file import quantize_files
from dqc.models.classes import default_dtype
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


TOOLS: dict[str, Callable[[Path, Path], object]] = {
    run.__name__: run for run in (dqc_quantize, dqc_load, sdnq, torchao)
}


def measure(tool: str, source: Path, out: Path) -> dict[str, float]:
    import_module(tool.partition("_")[0])
    library.obstacle()
    with PeakMemory(torch.device("cpu"), anonymous=True) as peak:
        start = time.perf_counter()
        result = TOOLS[tool](source, out)
        seconds = time.perf_counter() - start
    written = sum(path.stat().st_size for path in out.rglob("*.safetensors"))
    size = dqc.plan_of(result).bytes if tool == "dqc_load" else written
    return {"seconds": seconds, "peak MB": (peak.bytes - peak.start) / 1e6, "result MB": size / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child[0], *map(Path, arguments.child[1:]))))
        return
    runs: dict[str, list[dict[str, float]]] = {tool: [] for tool in TOOLS if find_spec(tool.partition("_")[0])}
    with tempfile.TemporaryDirectory() as folder:
        source, out = f"{folder}/source", f"{folder}/out"
        with default_dtype(torch.bfloat16):
            FluxTransformer2DModel(num_layers=2, num_single_layers=4).save_pretrained(source)
        for _ in range(arguments.rounds):
            for tool, own in runs.items():
                subprocess.run(["sync"], check=True)  # No tool pays for flushing another's files.
                command = [sys.executable, "-m", "benchmarks.loading", "--child", tool, source, out]
                child = subprocess.run(command, capture_output=True, text=True)
                if child.returncode:
                    print(f"{tool} failed: {child.stderr.strip().splitlines()[-1]}")
                else:
                    own.append(json.loads(child.stdout.splitlines()[-1]))
                shutil.rmtree(out, ignore_errors=True)
    for tool, own in runs.items():
        print(f"{tool:13}", *(f"{median(run[key] for run in own):8.1f} {key}" for key in (own[0] if own else ())))


if __name__ == "__main__":
    main()
