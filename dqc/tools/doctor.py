"""What dqc can do on this machine, and why not the rest."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator
from functools import partial

import torch
from pydantic import BaseModel

from dqc.backends import BACKENDS, Problem, attention
from dqc.backends.attention.problem import AttentionProblem
from dqc.backends.attention.problem import fault as attention_fault
from dqc.backends.choice import race_of, recommended_method, winner_of
from dqc.backends.race import SLOWER
from dqc.backends.refusals import Cause, Refusal, missing_triton
from dqc.compile import inductor_patch
from dqc.errors import DqcError
from dqc.io.cache import cache_folder
from dqc.kernels import probation
from dqc.quant_methods import METHODS, spec_for
from dqc.tools.environment import describe_environment
from dqc.tools.metrics.backbone import HOW_TO_SUPPLY, find_backbone
from dqc.tools.metrics.perceptual import Lpips

# The layer that is checked and timed. A card needs FLUX's width to be kept busy.
CPU_FEATURES, CARD_FEATURES = 1024, 3072


class MethodHealth(BaseModel):
    method: str
    kernel: str
    native: bool
    # Its time over the unquantized layer's. None if every backend failed.
    relative_time: float | None
    # Backend -> None if it passed its check against the reference, else what was wrong.
    checks: dict[str, str | None]
    # Backend -> why it cannot run this method here.
    refusals: dict[str, str]
    why_not_native: str | None


class Health(BaseModel):
    environment: dict[str, str]
    methods: list[MethodHealth]
    # Attention kernel that could run here -> None if it passed its check, else what was wrong.
    attention: dict[str, str | None]
    recommended_method: str | None
    notes: list[str]
    inductor_patch: str
    cxx_compiler: str
    lpips: str
    cache: str


def examine(device: torch.device) -> Health:
    """It downloads nothing."""
    specs = [*map(spec_for, METHODS), spec_for("int8", "none")]
    features = CPU_FEATURES if device.type == "cpu" else CARD_FEATURES
    problems = (Problem(spec, features, features, torch.bfloat16, device, not spec.activations) for spec in specs)
    methods = list(map(_method, problems))
    needed = inductor_patch.is_applied() or inductor_patch.is_needed()
    return Health(
        environment=describe_environment(device),
        methods=methods,
        attention=dict(_attention_checks(device)),
        recommended_method=recommended_method(device),
        notes=list(filter(None, [_slowness(methods), missing_triton(device)])),
        inductor_patch="needed on this torch; compile_blocks applies it" if needed else "not needed on this torch",
        cxx_compiler=cxx_compiler() or "none. Install g++ for the fast CPU kernels, and to compile on a CPU",
        lpips=_lpips(),
        cache=str(cache_folder()),
    )


def cxx_compiler() -> str | None:
    return shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0])


def _method(problem: Problem) -> MethodHealth:
    refusals = {name: refusal for name, backend in BACKENDS.items() if (refusal := backend.refusal(problem))}
    race = race_of(problem)
    result = race.run()
    chosen = BACKENDS[winner_of(race, result)]
    checks = {name: result.faults[name].text if name in result.faults else None for name in race.contenders}
    return MethodHealth(
        method=problem.spec.label,
        kernel=chosen.name,
        native=chosen.native,
        relative_time=result.relative_time(chosen.name),
        checks=checks,
        refusals={name: str(refusal) for name, refusal in refusals.items()},
        why_not_native=None if chosen.native else _why_not_native(problem, checks, refusals),
    )


def _attention_checks(device: torch.device) -> Iterator[tuple[str, str | None]]:
    for mode in ("int8", "fp8"):
        problem = AttentionProblem(mode, torch.bfloat16, device, attention.USUAL_WIDTH, attention.USUAL_WIDTH)
        for kernel in attention.contenders(problem):
            fault = probation.fault_of(kernel.name, device, partial(attention_fault, problem, kernel))
            yield kernel.name if kernel.is_exact else f"{kernel.name} in {mode}", fault.text if fault else None


def _slowness(methods: list[MethodHealth]) -> str | None:
    times = {entry.method: entry.relative_time for entry in methods if entry.relative_time is not None}
    if not (slower := [f"{method} ({time:.1f}×)" for method, time in times.items() if time > SLOWER]):
        return None
    faster = sorted((method for method, time in times.items() if time < 1), key=times.__getitem__)
    return f"Slower than unquantized here: {', '.join(slower)}. Faster: {', '.join(faster) or 'no method'}."


def _why_not_native(problem: Problem, checks: dict[str, str | None], refusals: dict[str, Refusal]) -> str:
    if problem.spec.activations is None:
        return "weight-only layers always dequantize their weights"
    if any(BACKENDS[name].native for name in checks):
        return "the native kernels were slower here, or failed their check"
    native = [refusal for name, refusal in refusals.items() if BACKENDS[name].native]
    # Among those that came closest to running, the later backends ask for the least.
    closest = max(reversed(native), key=lambda refusal: refusal.cause)
    return "no kernel multiplies this format natively" if closest.cause == Cause.FORMAT else closest


def _lpips() -> str:
    try:
        if path := find_backbone(download=False):
            return f"{Lpips(path).network}, from {path}"
    except DqcError as error:
        return str(error)
    return f"no weights here yet; compare will try to download them. If it cannot: {HOW_TO_SUPPLY}"
