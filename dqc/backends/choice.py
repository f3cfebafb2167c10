"""Choose a backend: drop those that refuse or fail the check, keep the fastest, and remember it on disk."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from dqc.backends import cpu, hardware, torch_cuda, triton_cuda, vllm_cutlass
from dqc.backends.base import Backend, Problem
from dqc.backends.check import Trial, scaled_down
from dqc.backends.reference import Reference
from dqc.errors import DqcError, suggest
from dqc.io.cache import cache_folder
from dqc.io.publish import write_atomically
from dqc.quant_methods import METHODS, spec_for

logger = logging.getLogger(__name__)

# In the order that they are expected to win.
_KINDS: tuple[type[Backend], ...] = (
    vllm_cutlass.VllmCutlass,
    triton_cuda.TritonScaledMm,
    triton_cuda.TritonFp8,
    torch_cuda.ScaledMm,
    triton_cuda.TritonInt8,
    torch_cuda.IntMm,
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
BACKENDS = {kind.name: kind() for kind in _KINDS}
# A later backend must be this much faster to displace an earlier one, so that timing noise does not decide.
CLEAR_WIN = 0.9
# ...and must save this many seconds.
WORTH_SAVING = 2e-5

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
    problems = {method: Problem(spec_for(method), 1024, 1024, torch.bfloat16, device) for method in METHODS}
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
    key = [hardware.describe(problem.device), torch.__version__, _source_digest(), repr(problem)]
    key += [backend.name for backend in candidates]
    path = cache_folder() / "backends" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replicas that start together must agree, and must not time each other's load.
        with FileLock(path.parent / "lock"):
            result = _recall(path, candidates)
            if result is None:
                result = _measure(problem, candidates)
                write_atomically(path, json.dumps({"key": key, "winner": result[0], "faults": result[1]}))
    except OSError as error:
        logger.warning("Backend choices cannot be kept in %s (%s), so each start measures anew.", path.parent, error)
        result = _measure(problem, candidates)
    winner, faults = result
    for name, fault in faults.items():
        logger.warning("The backend %s failed its check for %s: %s. Using %s.", name, problem.spec.label, fault, winner)
    return winner


def _recall(path: Path, candidates: list[Backend]) -> tuple[str, dict[str, str]] | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_text())
        if BACKENDS[record["winner"]] in candidates:
            return record["winner"], dict(record["faults"])
    return None


def _measure(problem: Problem, candidates: list[Backend]) -> tuple[str, dict[str, str]]:
    trial = Trial.of(problem)
    faults = {backend.name: fault for backend in candidates if (fault := trial.fault(backend))}
    # The reference only ever wins a race on a tiny layer, by noise; it is for when nothing else is sound.
    sound = [b for b in candidates if b.name not in (*faults, Reference.name)] or [BACKENDS[Reference.name]]
    winner, best = sound[0], trial.seconds(sound[0])
    for backend in sound[1:]:
        if (seconds := trial.seconds(backend)) < min(CLEAR_WIN * best, best - WORTH_SAVING):
            winner, best = backend, seconds
    return winner.name, faults


@cache
def _source_digest() -> str:
    """A changed kernel must be checked again, whether or not the version number moved."""
    package = Path(__file__).parents[1]
    found = (path for part in ("backends", "kernels", "quant_methods") for path in (package / part).rglob("*"))
    files = sorted(path for path in found if path.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
