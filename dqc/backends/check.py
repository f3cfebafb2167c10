"""Hold a backend against the reference on the device itself, and time it.

The check must pass what honest hardware does to a product, which is to round its operands and its sums, and nothing
else. So each output is allowed an error that follows from the size of its own terms.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import hardware, timing
from dqc.backends.base import Backend, Problem, Reference
from dqc.quant_methods import Quantized

# The least relative error allowed for one rounding. TF32 matmuls cut FP32 operands to ten bits.
FINEST_ROUNDING = 2.0**-10
# FP8 tensor cores align each product to the running sum, and keep 13 bits below that sum's first.
FP8_ADDER_STEP = 2.0**-13
CHECK_ROWS = 37
# The rows that a card is timed with: the first of these for which it has room.
CARD_ROWS = (4096, 1024, 256, 64, 16)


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
    def of(cls, problem: Problem, rows: int | None = None) -> Trial:
        hardware.require_dtypes_of(problem.spec, problem.device)
        rows = rows or row_counts(problem)[-1]
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        columns, activations = problem.in_features, problem.spec.activations
        # Channels of unlike sizes expose a misplaced scale.
        weight = normal(problem.out_features, columns) * normal(problem.out_features, 1).exp() / columns
        awkward = normal(CHECK_ROWS, columns) * normal(CHECK_ROWS, 1).exp()
        huge, tiny = (1e3, 1e-3) if problem.dtype == torch.float16 else (1e30, 1e-30)
        if activations and activations.has_tensor_scale:
            huge = 30.0  # One scale serves every row, so a larger outlier would leave nothing else to check.
        weight[1:2], awkward[0], awkward[2], awkward[3, 0] = 0, 0, awkward[2] * tiny, huge
        awkward[5, :-1], awkward[5, -1] = 0, 1  # All of this row is lost with a dropped tail.
        if activations and activations.element == "int8":
            # The largest sum there can be, which a narrow accumulator saturates. An FP8 adder would only round it.
            weight[2:3], awkward[1] = 1 / columns, 1
        others = [normal(problem.out_features) / columns, awkward, normal(rows, columns)]
        quantized = problem.spec.weights.quantize(weight.to(problem.device))
        return cls(problem, quantized, *(tensor.to(problem.device, problem.dtype) for tensor in others))

    def fault(self, backend: Backend) -> str | None:
        """What is wrong with the backend's results, or None. Its exceptions pass through."""
        for case in self._cases:
            actual = self._run(backend, case.inputs, case.bias)
            if actual.shape != case.expected.shape or actual.dtype != case.inputs.dtype:
                return f"it returned {actual.dtype} {tuple(actual.shape)}"
            if (error_share := case.excess(actual)) is not None:
                return f"its result is off by {error_share:.1%}"
        return None

    def seconds(self, backend: Backend) -> float:
        spec = self.problem.spec

        def layer() -> Tensor:
            inputs = self.usual_inputs
            if spec.activations is None and spec.weights.rotation:  # Otherwise it is a part of quantizing.
                inputs = backend.rotate(inputs, spec.weights.rotation).to(inputs.dtype)
            return self._run(backend, inputs, self.bias)

        return timing.seconds(layer, self.problem.device)

    def unquantized_seconds(self) -> float:
        device = self.problem.device
        dtype = hardware.fastest_float(device, self.problem.dtype)
        operands = self.usual_inputs.to(dtype), self.weight.dequantize(dtype), self.bias.to(dtype)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return timing.seconds(lambda: F.linear(*operands), device)

    @cached_property
    def _cases(self) -> list[_Case]:
        # Kernels take another path for very few rows, so both counts are tried whichever is usual.
        operands = (self.awkward_inputs, None), (self.usual_inputs, self.bias), (self.awkward_inputs[3:5], None)
        with torch.no_grad(), torch.autocast(self.problem.device.type, enabled=False):
            return [_Case.of(self.problem, inputs, self.weight, bias) for inputs, bias in operands]

    def _run(self, backend: Backend, inputs: Tensor, bias: Tensor | None) -> Tensor:
        with torch.no_grad(), torch.autocast(self.problem.device.type, enabled=False):
            return backend.linear(inputs, self.problem.spec.activations, self.weight, bias)


@dataclass(frozen=True)
class _Case:
    """One call, the reference's result, and how far from it rounding can lead."""

    inputs: Tensor
    bias: Tensor | None
    expected: Tensor
    # Each output's magnitude, plus the root sum of squares of its terms: a sum that cancels keeps their errors.
    size: Tensor
    # Shares of `size`: the most that one output may be off, and the most that all may be off in one direction.
    tolerance: float
    gain_tolerance: float

    @classmethod
    def of(cls, problem: Problem, inputs: Tensor, weight: Quantized, bias: Tensor | None) -> _Case:
        activations, info = problem.spec.activations, torch.finfo(problem.dtype)
        expected = Reference().linear(inputs.float(), activations, weight, bias)
        values = inputs.float() if activations is None else activations.fake_quantize(inputs)
        # Below its smallest normal number, a dtype's error stops shrinking with the value.
        smallest = max(info.tiny, torch.finfo(torch.float32).tiny)
        magnitudes = values.abs().clamp_min_(smallest)
        top = magnitudes.amax(1, keepdim=True)
        relative = magnitudes.div_(top).clamp_min_(1e-12)  # So that the squares neither overflow nor vanish.
        squares = relative.square_() @ weight.dequantize().abs_().clamp_min_(smallest).square_().T
        size = squares.sqrt_().mul_(top).add_(expected.abs()).add_(smallest if bias is None else bias.abs() + smallest)
        rounding = max(info.eps / 2, FINEST_ROUNDING)
        is_fp8 = activations is not None and activations.element == weight.scheme.element == "e4m3"
        adder = FP8_ADDER_STEP * problem.in_features**0.5 if is_fp8 else 0
        return cls(inputs, bias, expected, size, 5 * rounding + 3 * adder, 3 * rounding + adder / 2)

    def excess(self, actual: Tensor) -> float | None:
        """The error as a share of the result, if it is more than rounding explains."""
        errors, expected = (actual.float() - self.expected).div_(self.size), self.expected / self.size
        # Rounding errors average out over the outputs, and a wrong scale does not. The 1 covers a tiny layer's luck.
        gain = (errors * expected).sum().abs() / (expected.square().sum() + 1)
        worst, drift = torch.stack((errors.abs_().amax(), gain)).tolist()
        return worst if not worst <= self.tolerance else drift if drift > self.gain_tolerance else None


def row_counts(problem: Problem) -> tuple[int, ...]:
    """The counts of rows that stand for the problem, from the most usual down to the first that there is room for."""
    if problem.few_rows:
        return (1,)
    if problem.device.type != "cuda":
        return (256,) if problem.device.type == "cpu" else CARD_ROWS[:1]
    # The comparison holds several FP32 copies of the inputs and the outputs, and a small card may be nearly full.
    room = torch.cuda.mem_get_info(problem.device)[0] // (64 * (problem.in_features + problem.out_features))
    too_many = sum(rows > room for rows in CARD_ROWS)
    return CARD_ROWS[: too_many + 1]
