"""One timed part, in a process of its own: python -m benchmarks.gpu_check.parts PART TOY SECONDS FOLDER"""

from __future__ import annotations

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.gpu_check import decoder, kernels
from benchmarks.gpu_check.results import Row, send
from benchmarks.gpu_check.runner import NO_GPU
from benchmarks.gpu_check.sparse import sparse_attentions
from benchmarks.gpu_check.steps import StepTimer, Targets
from dqc.backends.hardware import best_device
from dqc.quant_methods import METHODS
from dqc.tools.environment import describe_environment

# For FLUX.1-dev on an H100.
LINEARS = Targets(eager_speedup=1.2, compiled_ms=80, over_torchao=1.15)
WITH_ATTENTION = Targets(compiled_speedup=2.3)
# For Wan 14B. Its blocks are alike, and all 40 would take seconds for each call.
VIDEO, VIDEO_BLOCKS = Targets(compiled_speedup=1.5), 4
# Trellis coding runs on the CPU, and would take minutes for all of FLUX.
TRELLIS_BLOCKS = 3
# Enough for copies to overlap with work.
OFFLOADED_BLOCKS = 9
# Before its time limit, a part prints where its threads are.
LAST_WORDS_SECONDS = 2


def rows_of(part: str, toy: bool, folder: Path) -> Iterator[Row]:
    trellis = [method for method, scheme in METHODS.items() if scheme.trellis]
    if part == "kernels":
        yield from kernels.attentions(toy)
        yield from kernels.matmuls([method for method in METHODS if method not in trellis], toy)
    elif part == "trellis":
        yield from kernels.matmuls(trellis, toy, most_shapes=1)
        yield from StepTimer(toy, folder, TRELLIS_BLOCKS).ours({"method": "w4a8"}, Targets())
    elif part == "attention":
        yield from StepTimer(toy, folder).ours({"method": "fp8", "attention": "fp8"}, WITH_ATTENTION)
    elif part == "wan":
        yield from StepTimer(toy, folder, VIDEO_BLOCKS, "wan").ours({"method": "fp8", "attention": "fp8"}, VIDEO)
    elif part == "sparse":
        yield from sparse_attentions(toy)
        yield from StepTimer(toy, folder, VIDEO_BLOCKS, "wan").ours({"method": "fp8", "sparse_attention": 0.25}, VIDEO)
    elif part == "decoder":
        yield from decoder.decodes(toy)
        yield from decoder.layers(toy)
    elif part == "offload":
        yield from StepTimer(toy, folder, OFFLOADED_BLOCKS).offloaded()
    elif part == "more":
        timer = StepTimer(toy, folder)
        yield from timer.unquantized()
        yield from timer.ours({"method": "fp8", "attention": "int8"}, WITH_ATTENTION)
    else:
        timer = StepTimer(toy, folder)
        yield from timer.ours({"method": part}, LINEARS)
        yield from timer.torchao(part, LINEARS)


def main(part: str, toy: bool, seconds: float, folder: Path) -> int:
    if not (toy or torch.cuda.is_available()):
        return NO_GPU
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(seconds - LAST_WORDS_SECONDS, 1))
    machine = describe_environment(best_device())
    for package in ("triton", "torchao"):
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    send({"machine": machine})
    with torch.no_grad():
        for row in rows_of(part, toy, folder):
            send(row)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], bool(int(sys.argv[2])), float(sys.argv[3]), Path(sys.argv[4])))
