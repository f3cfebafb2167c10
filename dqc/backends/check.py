"""Hold a backend against the reference on the device itself, and time it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dqc.backends.base import Backend, Problem
from dqc.backends.reference import Reference
from dqc.errors import first_line
from dqc.quant_methods import Quantized

# A row's error may be this share of the row's size. Quantization itself costs 1% or more, a wrong scale far more.
# FP8 tensor cores keep only about 14 bits in their sums, which the FP32 figure allows for.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 8e-3}
CHECK_ROWS = 37
TIMED_RUNS = 3


def scaled_down(problem: Problem) -> Problem:
    """A problem that is quick to try and leaves the same remainders, so that it meets the same edge cases."""
    limit = 1536 if problem.device.type == "cpu" else 8192

    def shrink(length: int) -> int:
        return length if length < limit else limit + length % 256

    return replace(problem, out_features=shrink(problem.out_features), in_features=shrink(problem.in_features))


@dataclass(frozen=True)
class Trial:
    """Seeded operands for one problem."""

    problem: Problem
    weight: Quantized
    bias: Tensor
    awkward_inputs: Tensor
    usual_inputs: Tensor

    @classmethod
    def of(cls, problem: Problem) -> Trial:
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        columns = problem.in_features
        # Channels of unlike sizes expose a misplaced scale; saturated rows expose a narrow accumulator.
        weight = normal(problem.out_features, columns) * normal(problem.out_features, 1).exp() / columns
        weight[1:2], weight[2:3] = 0, 1 / columns
        awkward = normal(CHECK_ROWS, columns) * normal(CHECK_ROWS, 1).exp()
        huge, tiny = (1e3, 1e-3) if problem.dtype == torch.float16 else (1e30, 1e-30)
        if problem.spec.activations and problem.spec.activations.has_tensor_scale:
            huge = 30.0  # One scale serves every row, so a larger outlier would leave nothing else to check.
        awkward[0], awkward[1], awkward[2], awkward[3, 0] = 0, 1, awkward[2] * tiny, huge
        rows = 1 if problem.few_rows else 256 if problem.device.type == "cpu" else 4096
        dense = [normal(problem.out_features) / columns, awkward, normal(rows, columns)]
        quantized = problem.spec.weights.quantize(weight.to(problem.device))
        return cls(problem, quantized, *(tensor.to(problem.device, problem.dtype) for tensor in dense))

    def fault(self, backend: Backend) -> str | None:
        """What is wrong with the backend's results, or None."""
        # Kernels take another path for very few rows, so both counts are tried whichever is usual.
        for inputs, bias in (
            (self.awkward_inputs, None),
            (self.usual_inputs, self.bias),
            (self.awkward_inputs[3:5], None),
        ):
            expected = self._run(Reference(), inputs, bias).float()
            try:
                actual = self._run(backend, inputs, bias)
                synchronize(self.problem.device)
            except Exception as error:  # Drivers and compilers raise anything.
                return f"it raised {type(error).__name__}: {first_line(error)}"
            if actual.shape != expected.shape or actual.dtype != inputs.dtype:
                return f"it returned {actual.dtype} {tuple(actual.shape)}"
            # Sums that cancel have no size of their own, so their terms give the floor.
            floor = inputs.float().abs().amax(1) * self.weight.dequantize().abs().mean()
            size = torch.maximum(expected.abs().amax(1), floor).clamp_min(torch.finfo(inputs.dtype).tiny)
            worst = ((actual.float() - expected).abs().amax(1) / size).amax().item()
            if not worst <= TOLERANCE.get(inputs.dtype, TOLERANCE[torch.float32]) + torch.finfo(inputs.dtype).eps:
                return f"its result is off by {worst:.1%}"
        return None

    def seconds(self, backend: Backend) -> float:
        runs = []
        for _ in range(TIMED_RUNS + 1):
            start = time.perf_counter()
            self._run(backend, self.usual_inputs, self.bias)
            synchronize(self.problem.device)
            runs.append(time.perf_counter() - start)
        return min(runs[1:])

    def _run(self, backend: Backend, inputs: Tensor, bias: Tensor | None) -> Tensor:
        with torch.no_grad(), torch.autocast(self.problem.device.type, enabled=False):
            return backend.linear(inputs, self.problem.spec.activations, self.weight, bias)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
