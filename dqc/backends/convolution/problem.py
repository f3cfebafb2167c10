"""What a convolution kernel is asked, and the check and the timing of it on the device itself."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.backends import hardware, timing
from dqc.backends.check import FINEST_ROUNDING
from dqc.kernels.convolution import UPSAMPLING, Geometry, Norm, Operands, Triple, reference_convolution

# Of a pixel's size. After a norm, a last bit may round a code the other way; a wrong gain moves them all.
NORM_TOLERANCE = 0.02
# A trial keeps the remainder of a layer's channels by this, so that it meets the same edge cases.
CPU_CHANNELS = 256
# Of the picture that is timed: enough to keep the device busy.
TIMED_VALUES = {"cpu": 1 << 17, "cuda": 1 << 22}
MOST_CPU_PIXELS = 1024


@dataclass(frozen=True)
class ConvolutionProblem:
    """A kind of layer, whatever its padding and its pictures' size."""

    in_channels: int
    out_channels: int
    rotation: int
    taps: Triple
    stride: Triple
    dilation: Triple
    zoom: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, operands: Operands) -> ConvolutionProblem:
        x, geometry = operands.x, operands.geometry
        sizes = x.shape[-1], len(operands.codes), operands.rotation
        return cls(*sizes, geometry.taps, geometry.stride, geometry.dilation, geometry.zoom, x.dtype, x.device)

    def scaled_down(self) -> ConvolutionProblem:
        def shrink(count: int) -> int:
            return count if count < CPU_CHANNELS or self.device.type != "cpu" else CPU_CHANNELS + count % CPU_CHANNELS

        return replace(self, in_channels=shrink(self.in_channels), out_channels=shrink(self.out_channels))

    @property
    def geometry(self) -> Geometry:
        """With the padding that keeps a picture's size, which along frames is all in front."""
        if self.zoom > 1:
            return UPSAMPLING
        frames, rows, columns = (gap * (taps - 1) for taps, gap in zip(self.taps, self.dilation, strict=True))
        before, after = (frames, rows // 2, columns // 2), (0, rows - rows // 2, columns - columns // 2)
        return Geometry(self.taps, self.stride, self.dilation, before, after)


class ConvolutionKernel(ABC):
    name: str
    # The matmul backend whose name pins it. A kernel's tilings share one.
    family: str
    native = True

    @abstractmethod
    def refusal(self, problem: ConvolutionProblem) -> str | None:
        """Why this kernel cannot take the problem, or None if it can."""

    @abstractmethod
    def convolve(self, operands: Operands) -> Tensor:
        """As `reference_convolution`."""

    @property
    def label(self) -> str:
        return f"{self.family} ({'native' if self.native else 'emulated'})"


class Trial:
    """Seeded operands for one problem."""

    def __init__(self, problem: ConvolutionProblem) -> None:
        self.problem, self._generator = problem, torch.Generator().manual_seed(0)
        columns = problem.zoom**2 * math.prod(problem.taps) * problem.in_channels
        shape = problem.out_channels, columns
        codes = torch.randint(-127, 128, shape, generator=self._generator, dtype=torch.int8, device="cpu")
        codes[0] = 127  # With a pixel of equal values, the largest sum there can be.
        # Channels of unlike sizes expose a misplaced scale.
        scales = (self._normal(problem.out_channels, 1).float() / 2).exp() / (127 * columns**0.5)
        self._weight = codes.to(problem.device), scales

    def fault(self, kernel: ConvolutionKernel) -> str | None:
        """What is wrong with the kernel's results, or None. Its exceptions pass through."""
        for operands, expected, tolerance in self._cases:
            actual = kernel.convolve(operands)
            if actual.shape != expected.shape or actual.dtype != operands.x.dtype:
                return f"it returned {actual.dtype} {tuple(actual.shape)}"
            # The mean keeps a pixel of few channels, whose terms may cancel, from failing by chance.
            sizes = expected.norm(dim=-1)
            worst = ((actual.float() - expected).norm(dim=-1) / sizes.clamp_min(sizes.median())).amax().item()
            if not worst <= tolerance:
                return f"its result is off by {worst:.1%}"
        return None

    def seconds(self, kernel: ConvolutionKernel) -> float:
        return timing.seconds(lambda: kernel.convolve(self._timed), self.problem.device)

    def unquantized_seconds(self) -> float:
        """Of the layer as its model has it, with any upsampling before it."""
        problem, (_, stride, dilation, padding, *_) = self.problem, self._timed.geometry
        dtype = hardware.fastest_float(problem.device, problem.dtype)
        taps = (1, 3, 3) if problem.zoom > 1 else problem.taps
        x = self._timed.x.to(dtype).movedim(-1, 1)
        weight = x.new_ones(problem.out_channels, *taps, problem.in_channels).movedim(-1, 1)

        def layer() -> Tensor:
            if taps[0] > 1:
                return F.conv3d(x, weight, None, stride, padding, dilation)
            picture = F.interpolate(x[:, :, 0], scale_factor=problem.zoom) if problem.zoom > 1 else x[:, :, 0]
            return F.conv2d(picture, weight[:, :, 0], None, stride[1:], padding[1:], dilation[1:])

        return timing.seconds(layer, problem.device)

    @cached_property
    def _timed(self) -> Operands:
        problem = self.problem
        if problem.device.type == "cpu":
            pixels = min(TIMED_VALUES["cpu"] // problem.in_channels, MOST_CPU_PIXELS)
        else:
            pixels = TIMED_VALUES["cuda"] // max(problem.in_channels, problem.out_channels)
        frames = problem.geometry.before[0] + 1
        side = max(math.isqrt(pixels // frames), 1)
        operands = self._operands(self._normal(1, frames, side, side, problem.in_channels))
        return operands._replace(geometry=operands.geometry._replace(before=(0, *operands.geometry.before[1:])))

    @cached_property
    def _cases(self) -> list[tuple[Operands, Tensor, float]]:
        problem, channels = self.problem, self.problem.in_channels
        shape = 2, 1 if problem.taps[0] == 1 else 3, 5, 13
        x = self._normal(*shape, channels) * self._normal(*shape, 1).exp()
        awkward = x.clone()
        awkward[0, 0, 0, 0], awkward[0, 0, 2, 2], awkward[1, 0, 4, 12, -1] = 0, 1, 1000
        plain = self._operands(awkward)
        residual = self._normal(*reference_convolution(plain).shape)
        norm = Norm(self._normal(channels), self._normal(channels), math.gcd(channels, 4), 1e-6)
        cases = (
            (plain, 4 * max(torch.finfo(problem.dtype).eps / 2, FINEST_ROUNDING)),
            (self._operands(x)._replace(norm=norm, residual=residual), NORM_TOLERANCE),
            (self._operands(x)._replace(norm=Norm(norm.weight * channels**0.5, None), bias=None), NORM_TOLERANCE),
        )
        return [(case, reference_convolution(case._replace(x=case.x.float())), limit) for case, limit in cases]

    def _operands(self, x: Tensor) -> Operands:
        return Operands(
            x, *self._weight, self._normal(len(self._weight[0])), self.problem.rotation, self.problem.geometry
        )

    def _normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.to(self.problem.device, self.problem.dtype)
