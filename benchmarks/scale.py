"""`dqc quantize` on FLUX.1-dev's real size, beside a tenth of it, and one forward of the result.

The weights are random. It needs 40 GB of disk and 14 GB of memory.
"""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel

import dqc
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.model_files import ModelWriter
from dqc.checkpoint.tensor_files import COPY_PIECE, Piece
from dqc.kernels.cpu import library
from dqc.loading.file_to_file import quantize_files
from dqc.models import classes
from dqc.tools.bench.workloads import ARCHITECTURES, Workload
from dqc.tools.memory import PeakMemory

CPU = torch.device("cpu")


def write_source(folder: Path, dual: int, single: int) -> None:
    config = {"num_layers": dual, "num_single_layers": single, "guidance_embeds": True}
    model = classes.build_on_meta(FluxTransformer2DModel, config, torch.bfloat16)
    noise = (0.01 * torch.randn(COPY_PIECE)).bfloat16()
    pieces = (
        Piece(name, start, noise[: tensor.numel() - start])
        for name, tensor in disk_tensors(model).items()
        for start in range(0, tensor.numel(), COPY_PIECE)
    )
    ModelWriter(folder / "source").write(model, pieces)
    for path in (folder / "source").iterdir():  # Both sizes then start from the disk, not from the page cache.
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the temporary files go")
    library.obstacle()
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name, torch.no_grad():
        folder = Path(name)
        for dual, single in ((2, 4), (19, 38)):
            shutil.rmtree(folder / "out", ignore_errors=True)
            write_source(folder, dual, single)
            with PeakMemory(CPU, anonymous=True) as peak:
                start = time.perf_counter()
                plan = quantize_files(folder / "source", dqc.Recipe.of("int8"), folder / "out", device=CPU)
                seconds = time.perf_counter() - start
            sizes = f"{plan.source_bytes / 1e9:.1f} GB to {plan.bytes / 1e9:.1f} GB"
            print(f"{sizes}: {seconds:.1f} s, {(peak.bytes - peak.start) / 1e6:.0f} MB of memory", flush=True)
            shutil.rmtree(folder / "source")
        with PeakMemory(CPU, anonymous=True) as peak:
            start = time.perf_counter()
            model = dqc.load(folder / "out")
            print(f"load: {time.perf_counter() - start:.1f} s")
        print(f"load: {(peak.bytes - peak.start) / 1e9:.2f} GB of memory")
        forward = Workload("", model, ARCHITECTURES["flux"].inputs(model.config, 8, 16)).forward(model, torch.bfloat16)
        start, is_finite = time.perf_counter(), bool(forward().isfinite().all())
        print(f"one forward of 64 + 16 tokens: {time.perf_counter() - start:.1f} s, finite: {is_finite}")


if __name__ == "__main__":
    main()
