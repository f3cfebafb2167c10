"""The Python time of one quantized linear on the GPU path, as a multiple of a tiny `nn.Linear`'s. It needs no GPU.

The kernels are compiled for an H100 and called through Triton as usual, on CPU tensors. Only the last step, the call
into the driver or cuBLAS, is a stub. Run it as `python -m benchmarks.overhead`.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from triton.compiler import CompiledKernel

import dqc
from benchmarks.ahead_of_time import CARDS, driver_for
from benchmarks.table import Table, run
from dqc.kernels.gpu import launch, tiling
from dqc.layers import QuantLinear
from dqc.quant_methods.weight import empty_fields

FEATURES, ROUNDS, CALLS = 3072, 30, 200
CASES: dict[str, tuple[dict[str, Any], str]] = {
    "fp8": ({"method": "fp8"}, "triton_scaled_mm"),
    "fp8, persistent": ({"method": "fp8"}, "persistent_fp8"),
    "int8": ({"method": "int8"}, "triton_int8"),
    "int8, persistent": ({"method": "int8"}, "persistent_int8"),
    "fp8 modulation": ({"method": "fp8", "activations": "none"}, "triton_unpacking"),
    "int8 modulation": ({"method": "int8", "activations": "none"}, "triton_unpacking"),
}


@contextmanager
def launches_stubbed(launched: Callable[..., object] = lambda *arguments: None) -> Iterator[None]:
    """`launched` gets what the driver would, and every tiling is as fast as the next."""

    def load(kernel: Any) -> None:
        kernel._run, kernel.function = launched, 0

    def scaled_mm(left: Tensor, right: Tensor, *others: object, out_dtype: torch.dtype, **options: object) -> Tensor:
        return torch.empty(left.shape[0], right.shape[1], dtype=out_dtype)

    with (
        driver_for(CARDS[90]),
        mock.patch.object(CompiledKernel, "_init_handles", load),
        mock.patch.object(torch, "_scaled_mm", scaled_mm),
        # Under another name than a real card's, whose tunings these must not pass for.
        mock.patch.multiple(launch, _calls={}, _cards=defaultdict(lambda: CARDS[90]._replace(name="stub"))),
        mock.patch.multiple(tiling, seconds=lambda call, arguments: 1.0, _tunings={}),
    ):
        yield


def layer_on(backend: str, recipe: dict[str, Any], features: int = FEATURES) -> QuantLinear:
    spec = dqc.Recipe.of(recipe).spec
    assert spec is not None
    original = nn.Linear(features, features, dtype=torch.bfloat16)
    layer = QuantLinear(original, spec, empty_fields(spec, features, features, "cpu"))
    layer.backend, layer._prepared_for = backend, (torch.device("cpu"), torch.bfloat16)
    return layer


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The best round of each. Rounds take turns, so that a busy moment costs all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.thread_time()
            for _ in range(CALLS):
                call()
            best[name] = min(best[name], (time.thread_time() - start) / CALLS * 1e6)
    return best


@torch.no_grad()
def overhead() -> Table:
    calls: dict[str, Callable[[], object]] = {"nn.Linear(4, 4)": partial(nn.Linear(4, 4), torch.zeros(1, 2, 4))}
    for name, (recipe, backend) in CASES.items():
        # Tokens come in batches, and a modulation layer gets one row for each sample.
        shape = (1, FEATURES) if "activations" in recipe else (1, 2, FEATURES)
        calls[name] = partial(layer_on(backend, recipe), torch.zeros(shape, dtype=torch.bfloat16))
    with launches_stubbed():
        times = microseconds(calls)
    baseline = times["nn.Linear(4, 4)"]
    rows = {name: {"µs": f"{taken:.1f}", "Ratio": f"{taken / baseline:.1f}×"} for name, taken in times.items()}
    return Table(method=f"Python's time for a call, in the best of {ROUNDS} rounds.", subject="Layer", rows=rows)


if __name__ == "__main__":
    run(overhead)
