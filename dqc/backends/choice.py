"""Choose a backend: drop those that refuse or fail the check, keep the fastest, and remember it on disk."""

from __future__ import annotations

import logging
import os
import threading
from functools import cache

import torch

from dqc.backends import cpu, hardware, torch_block_fp8, torch_cuda, trellis, triton_cuda, vllm_cutlass
from dqc.backends.base import Backend, Problem
from dqc.backends.check import Trial, scaled_down
from dqc.backends.reference import Reference
from dqc.errors import DqcError, suggest
from dqc.io.cache import Cache
from dqc.quant_methods import METHODS, spec_for

logger = logging.getLogger(__name__)

# In the order that they are expected to win.
_KINDS: tuple[type[Backend], ...] = (
    vllm_cutlass.VllmCutlass,
    triton_cuda.TritonScaledMm,
    triton_cuda.PersistentFp8,
    triton_cuda.TritonFp8,
    torch_cuda.ScaledMm,
    triton_cuda.TritonInt8,
    triton_cuda.OverlappedInt8,
    triton_cuda.PersistentInt8,
    torch_cuda.IntMm,
    triton_cuda.TritonBlockFp8Mm,
    triton_cuda.TritonBlockFp8,
    torch_block_fp8.BlockFp8Mm,
    triton_cuda.TritonBlockScaledMm,
    triton_cuda.TritonMx,
    torch_cuda.BlockScaledMm,
    triton_cuda.TritonUnpacking,
    torch_cuda.Dequantized,
    cpu.CpuVnni,
    cpu.CpuInt16,
    cpu.CpuFloat,
    cpu.CpuTorch,
    Reference,
)
# The trellis backends refuse every other format, so they can go first.
BACKENDS = {backend.name: backend for backend in (*trellis.BACKENDS, *(kind() for kind in _KINDS))}
# A later backend must be this much faster to displace an earlier one, so that timing noise does not decide.
CLEAR_WIN = {"cpu": 0.9, "cuda": 0.97}
# ...and must save this many seconds.
WORTH_SAVING = {"cpu": 2e-5, "cuda": 2e-6}

_measuring = threading.Lock()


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


def choose(problem: Problem, pin: tuple[str, ...] = ()) -> Backend:
    """With a pin, the first of the pinned backends that can take the problem; nothing is timed."""
    with _measuring:
        return BACKENDS[_pinned(problem, pin) if pin else _fastest(problem)]


def forget_choices() -> None:
    """Drop what this process remembers. What is on disk stays."""
    _pinned.cache_clear()
    _fastest.cache_clear()


def _willing(problem: Problem) -> list[Backend]:
    return [backend for backend in BACKENDS.values() if backend.refusal(problem) is None]


@cache
def _pinned(problem: Problem, pin: tuple[str, ...]) -> str:
    reasons = []
    for name in pin:
        if (refusal := BACKENDS[name].refusal(problem)) is not None:
            reasons.append(f"{name} {refusal}")
        elif (fault := Trial.of(scaled_down(problem)).fault(BACKENDS[name])) is not None:
            raise DqcError(f"The pinned backend {name} is wrong on {problem.device}: {fault}. Pin another.")
        else:
            return name
    others = [backend.name for backend in _willing(problem)]
    raise DqcError(
        f"No pinned backend can run {problem.spec.label} on {problem.device}: {'; '.join(reasons)}. "
        f"Add one that can, such as '{','.join([*pin, others[0]])}'."
    )


@cache
def _fastest(problem: Problem) -> str:
    candidates, problem = _willing(problem), scaled_down(problem)
    key = hardware.describe(problem.device), torch.__version__, repr(problem), [backend.name for backend in candidates]
    winner, faults = Cache.named("backends").remember(key, lambda: _measure(problem, candidates))
    for name, fault in faults.items():
        logger.warning("The backend %s failed its check for %s: %s. Using %s.", name, problem.spec.label, fault, winner)
    return winner


def _measure(problem: Problem, candidates: list[Backend]) -> tuple[str, dict[str, str]]:
    trial = Trial.of(problem)
    faults = {backend.name: fault for backend in candidates if (fault := trial.fault(backend))}
    # The reference only ever wins a race on a tiny layer, by noise; it is for when nothing else is sound.
    sound = [b for b in candidates if b.name not in (*faults, Reference.name)] or [BACKENDS[Reference.name]]
    kind = "cuda" if problem.device.type == "cuda" else "cpu"
    winner, best = sound[0], trial.seconds(sound[0])
    for backend in sound[1:]:
        if (seconds := trial.seconds(backend)) < min(CLEAR_WIN[kind] * best, best - WORTH_SAVING[kind]):
            winner, best = backend, seconds
    return winner.name, faults
