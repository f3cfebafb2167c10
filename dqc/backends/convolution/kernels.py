"""The kernels that can run a W8A8 convolution."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dqc.backends import hardware
from dqc.backends.convolution.problem import ConvolutionKernel, ConvolutionProblem
from dqc.backends.refusals import triton_refusal
from dqc.kernels.convolution import Operands, reference_convolution
from dqc.kernels.cpu import convolution, library

# A pixel must fit a program's registers. No tap's sum can then overflow 32 bits, either.
MOST_CHANNELS = 8192
# The Triton kernel keeps a bit for each.
MOST_FRAME_TAPS = 63
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Emulated(ConvolutionKernel):
    """The reference, for when no other kernel is sound."""

    name = family = "reference"
    native = False

    def refusal(self, problem: ConvolutionProblem) -> None:
        return None

    def convolve(self, operands: Operands) -> Tensor:
        x = operands.x  # FP16 could overflow once it is rotated.
        dtype = hardware.fastest_float(x.device, x.dtype) if x.dtype == torch.bfloat16 else torch.float32
        return reference_convolution(operands, dtype)


@dataclass(frozen=True)
class Cpu(ConvolutionKernel):
    name: str
    function: str
    needs_vnni: bool

    @property
    def family(self) -> str:  # type: ignore[override]
        return self.name

    def refusal(self, problem: ConvolutionProblem) -> str | None:
        if problem.device.type != "cpu":
            return "needs a CPU"
        if self.needs_vnni and not (hardware.cpu_has_int8_dot() and library.vnni_flag()):
            return "needs a CPU with VNNI"
        return _layer_refusal(problem) or library.obstacle(convolution.PART)

    def convolve(self, operands: Operands) -> Tensor:
        return convolution.convolve(operands, self.function)


@dataclass(frozen=True)
class Triton(ConvolutionKernel):
    """One tiling. Each step's sums take as many registers again as the totals, which rules out larger ones."""

    pixels: int
    channels: int
    warps: int
    stages: int
    family = "triton_int8"

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.family} convolution in tiles of {self.pixels}×{self.channels}"

    def refusal(self, problem: ConvolutionProblem) -> str | None:
        if problem.taps[1] * problem.taps[2] > MOST_FRAME_TAPS:
            return f"needs at most {MOST_FRAME_TAPS} taps in a frame"
        return triton_refusal(problem.device, (8, 0)) or _layer_refusal(problem)

    def convolve(self, operands: Operands) -> Tensor:
        from dqc.kernels.gpu import convolution, tiling

        return convolution.convolve(operands, tiling.Tiling(self.pixels, self.channels, self.warps, self.stages))


def _layer_refusal(problem: ConvolutionProblem) -> str | None:
    if problem.in_channels > MOST_CHANNELS:
        return f"needs at most {MOST_CHANNELS} input channels"
    return None if problem.dtype in DTYPES else "needs FP32, BF16 or FP16"


EMULATED = Emulated()
TRITON_TILINGS = (Triton(128, 128, 8, 3), Triton(128, 64, 8, 3), Triton(64, 128, 4, 3), Triton(128, 32, 4, 3))
# In the order that they are expected to win.
NATIVE = (*TRITON_TILINGS, Cpu("cpu_vnni", "convolve_vnni", True), Cpu("cpu_int16", "convolve_int16", False))
