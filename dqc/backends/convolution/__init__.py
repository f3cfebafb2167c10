"""Choose what runs a W8A8 convolution, by a race for each kind of layer."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.backends.convolution.kernels import EMULATED, NATIVE
from dqc.backends.convolution.problem import ConvolutionKernel, ConvolutionProblem, Trial
from dqc.backends.race import UNQUANTIZED, Race
from dqc.errors import DqcError, warn_once
from dqc.kernels.convolution import Geometry, Norm, Operands, result_shape
from dqc.kernels.operator import operator


class Choice(NamedTuple):
    kernel: ConvolutionKernel
    # Its time over the unquantized layer's. None: it was not timed.
    relative_time: float | None = None


_racing = threading.Lock()
_choices: dict[tuple[ConvolutionProblem, tuple[str, ...]], Choice] = {}


def convolve(operands: Operands, pin: tuple[str, ...] = ()) -> Tensor:
    """As `reference_convolution`, by the fastest kernel that is sound."""
    x, codes, scales, bias, rotation, geometry, norm, residual = operands
    sizes = [*geometry.taps, *geometry.stride, *geometry.dilation, *geometry.before, *geometry.after, geometry.zoom]
    weight, shift, groups, eps = (None, None, 0, 0.0) if norm is None else norm
    return int8_convolution(
        x, codes, sizes, scales, bias, rotation, weight, shift, groups, eps, residual, ",".join(pin)
    )


def _geometry(sizes: Sequence[int]) -> Geometry:
    """An operator takes no tuple of tuples."""
    triples = [(sizes[start], sizes[start + 1], sizes[start + 2]) for start in range(0, 15, 3)]
    return Geometry._make([*triples, sizes[-1]])


@operator(lambda x, codes, sizes, *others: x.new_empty(result_shape(x, codes.shape[0], _geometry(sizes))))
def int8_convolution(
    x: Tensor, codes: Tensor, sizes: Sequence[int], scales: Tensor, bias: Tensor | None, rotation: int,
    norm_weight: Tensor | None, norm_bias: Tensor | None, groups: int, eps: float, residual: Tensor | None, pin: str,
) -> Tensor:  # fmt: skip
    """The choice is made in here, so a compiled graph serves every size and device."""
    norm = None if norm_weight is None else Norm(norm_weight, norm_bias, groups, eps)
    operands = Operands(x, codes, scales, bias, rotation, _geometry(sizes), norm, residual)
    kernel = choose(ConvolutionProblem.of(operands), tuple(filter(None, pin.split(",")))).kernel
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        return kernel.convolve(operands)


def choose(problem: ConvolutionProblem, pin: tuple[str, ...] = ()) -> Choice:
    if (problem, pin) not in _choices:
        with _racing, torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
            _choices[problem, pin] = _choices.get((problem, pin)) or _race(problem, pin)
    return _choices[problem, pin]


def expected(problem: ConvolutionProblem, pin: tuple[str, ...] = ()) -> Choice:
    """The choice if it has been made, or else the likely one, without running anything."""
    return _choices.get((problem, pin)) or Choice(next(iter(contenders(problem, pin)), EMULATED))


def contenders(problem: ConvolutionProblem, pin: tuple[str, ...] = ()) -> list[ConvolutionKernel]:
    """A pin names matmul backends. It holds here if one of them has a convolution that can take the problem."""
    for family in pin:
        if family == EMULATED.family:
            return []
        if pinned := [kernel for kernel in NATIVE if kernel.family == family and kernel.refusal(problem) is None]:
            return list(pinned)
    return [kernel for kernel in NATIVE if kernel.refusal(problem) is None]


def forget_choices() -> None:
    """Drop what this process remembers. What is on disk stays."""
    _choices.clear()


def _race(problem: ConvolutionProblem, pin: tuple[str, ...]) -> Choice:
    if not (kernels := {kernel.name: kernel for kernel in contenders(problem, pin)}):
        return Choice(EMULATED)
    small = problem.scaled_down()
    trial = cache(partial(Trial, small))

    def seconds(name: str) -> float:
        return trial().unquantized_seconds() if name == UNQUANTIZED else trial().seconds(kernels[name])

    result = Race(
        problem.device, repr(small), list(kernels), lambda name: trial().fault(kernels[name]), seconds
    ).result()
    winner = result.fastest(list(kernels), problem.device)
    for name, fault in result.faults.items():
        if winner is None and kernels[name].family in pin:
            raise DqcError(
                f"The pinned backend {name} convolves wrongly on {problem.device}: {fault.text}. Pin another."
            )
        warn_once(f"The convolution kernel {name} failed its check on {problem.device}: {fault.text}.")
    return Choice(EMULATED) if winner is None else Choice(kernels[winner], result.relative_time(winner))
