"""`dqc quantize` on FLUX.1-dev's real size, beside a tenth of it, and one forward of the result.

The weights are random. It needs 40 GB of disk and 14 GB of memory.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel

import dqc
from benchmarks.table import Table, run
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


@contextmanager
def measured(rows: dict[str, dict[str, str]], name: str) -> Iterator[None]:
    with PeakMemory(CPU, anonymous=True) as peak:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    rows[name] = {"Seconds": f"{seconds:.1f}", "Peak MB": f"{(peak.bytes - peak.start) / 1e6:,.0f}"}


@torch.no_grad()
def scale(scratch: Path | None = None, dual: int = 19, single: int = 38) -> Table:
    """The temporary files go to --scratch."""
    library.obstacle()
    rows: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        for depths in ((round(dual / 10), round(single / 10)), (dual, single)):
            shutil.rmtree(folder / "out", ignore_errors=True)
            write_source(folder, *depths)
            size = sum(path.stat().st_size for path in (folder / "source").iterdir())
            with measured(rows, f"`dqc quantize`, {size / 1e9:.1f} GB"):
                quantize_files(folder / "source", dqc.Recipe.of("int8"), folder / "out", device=CPU)
            shutil.rmtree(folder / "source")
        with measured(rows, "`dqc.load` of the result"):
            model = dqc.load(folder / "out")
        forward = Workload("", model, ARCHITECTURES["flux"].inputs(model.config, 8, 16)).forward(model, torch.bfloat16)
        with measured(rows, "One forward of 64 + 16 tokens"):
            if not forward().isfinite().all():
                raise FloatingPointError("The output holds NaN or Inf.")
    return Table(
        method="`int8`, from the disk. Memory is what the task adds, less mapped files.", subject="Task", rows=rows
    )


if __name__ == "__main__":
    run(scale)
