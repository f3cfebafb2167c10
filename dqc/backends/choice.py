"""Choose a matmul's backend: race those that are willing, and keep the fastest that passes its check."""

from __future__ import annotations

import logging
import os
import threading
from functools import cache, partial

import torch

from dqc.backends import cpu, hardware, torch_cuda, trellis, triton_cuda, vllm_cutlass
from dqc.backends.base import Backend, Problem, Reference
from dqc.backends.check import Trial, row_counts, scaled_down
from dqc.backends.race import UNQUANTIZED, Race, Result
from dqc.errors import DqcError, suggest
from dqc.quant_methods import METHODS, spec_for

logger = logging.getLogger(__name__)

# In the order that they are expected to win.
_IN_ORDER = (
    *trellis.BACKENDS,  # They refuse every other format, so they can go first.
    vllm_cutlass.VllmCutlass(),
    triton_cuda.TritonScaledMm(),
    triton_cuda.PERSISTENT_FP8,
    triton_cuda.TRITON_FP8,
    torch_cuda.ScaledMm(),
    triton_cuda.TRITON_INT8,
    triton_cuda.OVERLAPPED_INT8,
    triton_cuda.PERSISTENT_INT8,
    torch_cuda.IntMm(),
    triton_cuda.TritonBlockFp8Mm(),
    triton_cuda.TRITON_BLOCK_FP8,
    torch_cuda.BlockFp8Mm(),
    triton_cuda.TritonBlockScaledMm(),
    triton_cuda.TRITON_MX,
    torch_cuda.BlockScaledMm(),
    triton_cuda.TritonUnpacking(),
    torch_cuda.Dequantized(),
    cpu.CpuVnni(),
    cpu.CpuInt16(),
    cpu.CpuFloat(),
    cpu.CpuTorch(),
    Reference(),
)
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _IN_ORDER}

_measuring = threading.Lock()
# (problem, backend's name) -> its time over the unquantized layer's, for each choice that this process has made.
_relative_times: dict[tuple[Problem, str], float | None] = {}


def parse_pin(names: str | None) -> tuple[str, ...]:
    """Backend names with commas between them, from the argument or else from DQC_BACKEND."""
    pin = tuple((names or os.environ.get("DQC_BACKEND", "")).lower().replace(",", " ").split())
    for name in pin:
        if name not in BACKENDS:
            raise DqcError(f"There is no backend {name!r}.{suggest(name, BACKENDS)} Known: {', '.join(BACKENDS)}.")
    return pin


def expected(problem: Problem) -> Backend:
    """The likely choice, without running anything."""
    return _willing(problem)[0]


def native_methods(device: torch.device) -> list[str]:
    """The methods whose values this device can multiply as they are."""
    plain = (method for method, scheme in METHODS.items() if scheme.trellis is None)
    problems = {method: Problem(spec_for(method), 1024, 1024, torch.bfloat16, device) for method in plain}
    return [method for method, problem in problems.items() if any(backend.native for backend in _willing(problem))]


def recommended_method(device: torch.device) -> str | None:
    """The method that is likely to be the fastest there, if any is native."""
    native = native_methods(device)
    if "fp8" in native and not hardware.is_geforce(device):
        return "fp8"
    return "int8" if "int8" in native else None


def choose(problem: Problem, pin: tuple[str, ...] = ()) -> Backend:
    """With a pin, the first of the pinned backends that can take the problem."""
    with _measuring:
        return BACKENDS[_pinned(problem, pin) if pin else _fastest(problem)]


def relative_time(problem: Problem, backend: str) -> float | None:
    """A chosen backend's time over that of the unquantized layer. None if it has not been timed."""
    return _relative_times.get((problem, backend))


def race_of(problem: Problem, rows: int | None = None, names: list[str] | None = None) -> Race:
    """By default among all willing backends, with as many rows as there is room for."""
    problem = scaled_down(problem)
    rows = rows or row_counts(problem)[-1]
    # The reference would only ever win on a tiny layer, by noise. It is for when nothing else is sound.
    names = names or [backend.name for backend in _willing(problem) if backend.name != Reference.name]
    trial = cache(partial(Trial.of, problem, rows))

    def seconds(name: str) -> float:
        return trial().unquantized_seconds() if name == UNQUANTIZED else trial().seconds(BACKENDS[name])

    return Race(problem.device, (repr(problem), rows), names, lambda name: trial().fault(BACKENDS[name]), seconds)


def winner_of(race: Race, result: Result) -> str:
    return result.fastest(race.contenders, race.device) or Reference.name


def forget_choices() -> None:
    """Drop what this process remembers. What is on disk stays."""
    _pinned.cache_clear()
    _fastest.cache_clear()
    _relative_times.clear()


def _willing(problem: Problem) -> list[Backend]:
    return [backend for backend in BACKENDS.values() if backend.refusal(problem) is None]


@cache
def _pinned(problem: Problem, pin: tuple[str, ...]) -> str:
    reasons = []
    for name in pin:
        if (refusal := BACKENDS[name].refusal(problem)) is not None:
            reasons.append(f"{name} {refusal}")
            continue
        result = race_of(problem, names=[name]).run()
        if fault := result.faults.get(name):
            raise DqcError(f"The pinned backend {name} is wrong on {problem.device}: {fault.text}. Pin another.")
        _relative_times[problem, name] = result.relative_time(name)
        return name
    others = [backend.name for backend in _willing(problem)]
    raise DqcError(
        f"No pinned backend can run {problem.spec.label} on {problem.device}: {'; '.join(reasons)}. "
        f"Add one that can, such as '{','.join([*pin, others[0]])}'."
    )


@cache
def _fastest(problem: Problem) -> str:
    *larger, race = (race_of(problem, rows) for rows in row_counts(scaled_down(problem)))
    # A nearly full card races with few rows, unless it once had room for more.
    result = next(filter(None, map(Race.recall, larger)), None) or race.result()
    winner = winner_of(race, result)
    for name, fault in result.faults.items():
        label = problem.spec.label
        logger.warning("The backend %s failed its check for %s: %s. Using %s.", name, label, fault.text, winner)
    _relative_times[problem, winner] = result.relative_time(winner)
    return winner
