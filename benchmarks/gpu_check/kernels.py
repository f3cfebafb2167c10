"""Check and time every backend that will take a real layer's shape, and each attention kernel, beside BF16's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch.nn import functional as F

from benchmarks.gpu_check.failures import noting_failure
from benchmarks.gpu_check.results import Row
from dqc.backends import BACKENDS, Problem, attention
from dqc.backends.attention.problem import AttentionProblem, exact_attention, usual_operands
from dqc.backends.attention.problem import fault as attention_fault
from dqc.backends.check import Trial, scaled_down
from dqc.backends.hardware import best_device
from dqc.backends.timing import time_in_turns
from dqc.quant_methods import QuantSpec, spec_for

# (tokens, outputs, inputs)
SHAPES = {
    "FLUX attention": (4608, 3072, 3072),
    "FLUX single out": (4608, 3072, 15360),
    "FLUX modulation": (1, 18432, 3072),
    "Qwen-Image MLP": (6889, 12288, 3072),
    "Wan 14B MLP": (32760, 13824, 5120),
}
TOY_SHAPES = {"toy": (24, 48, 64), "toy modulation": (1, 48, 64)}
# (heads, tokens)
ATTENTIONS = {"FLUX": (24, 4608), "Wan 14B": (40, 32760)}


def matmuls(methods: Sequence[str], toy: bool, most_shapes: int | None = None) -> Iterator[Row]:
    """Every method on the first shape; on the others, only the native kernels and the modulation's."""
    for place, (shape, size) in enumerate(islice((TOY_SHAPES if toy else SHAPES).items(), most_shapes)):
        specs = [spec_for(method, "none" if size[0] == 1 else None) for method in methods]
        if "fp8" in methods and place == 0:
            specs += [spec_for("fp8", granularity=granularity) for granularity in ("tensor", "block")]
        for spec in specs:
            row: Row = {"shape": shape, "format": spec.label}
            with noting_failure(row):
                yield from _backends(row, spec, size, native_only=place > 0 and size[0] > 1)
            if "failure" in row:
                yield row


def _backends(start: Row, spec: QuantSpec, size: tuple[int, int, int], native_only: bool) -> Iterator[Row]:
    (rows, channels, columns), device = size, best_device()
    problem = Problem(spec, channels, columns, torch.bfloat16, device, few_rows=rows == 1)
    willing = [one for one in BACKENDS.values() if one.name != "reference" and one.refusal(problem) is None]
    if not (chosen := [backend for backend in willing if backend.native or not native_only]):
        return
    x, dense = (torch.randn(count, columns, device=device, dtype=problem.dtype) for count in (rows, channels))
    weight, bias, trial = spec.weights.quantize(dense), dense[:, 0].clone(), Trial.of(scaled_down(problem))
    for backend in chosen:
        row = start | {"kernel": backend.name}
        with noting_failure(row):
            # The check keeps only an error's first line, so the call comes first.
            row |= _race(partial(F.linear, x, dense, bias), partial(backend.linear, x, spec.activations, weight, bias))
            row["failure"] = trial.fault(backend)
        yield row


def attentions(toy: bool) -> Iterator[Row]:
    """dqc's tilings and each peer that is installed, beside torch's own choice."""
    for mode in ("int8", "fp8"):
        problem = AttentionProblem(mode, torch.bfloat16, best_device(), attention.USUAL_WIDTH, attention.USUAL_WIDTH)
        kernels = [kernel for kernel in attention.contenders(problem) if mode == "int8" or not kernel.is_exact]
        for shape, (heads, tokens) in ({"toy": (1, 32)} if toy else ATTENTIONS).items() if kernels else ():
            operands = usual_operands(problem, heads, tokens, tokens)
            for kernel in kernels:
                row: Row = {"shape": f"{shape} attention", "format": mode, "kernel": kernel.name}
                with noting_failure(row):
                    row |= _race(partial(exact_attention, operands), partial(kernel.attend, operands, mode))
                    row["failure"] = attention_fault(problem, kernel)
                yield row


def _race(baseline: Callable[[], object], contender: Callable[[], object]) -> Row:
    calls, device = {"BF16": baseline, "own": contender}, best_device()
    time_in_turns(calls, device, rounds=1)
    theirs, ours = (timing.seconds for timing in time_in_turns(calls, device, rounds=3, calls=5).values())
    return {"ms": ours * 1e3, "× BF16": theirs / ours}
