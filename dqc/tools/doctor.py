"""What dqc can do on this machine, and why not the rest."""

from __future__ import annotations

import os
import shlex
import shutil

import torch
from pydantic import BaseModel

from dqc.backends import BACKENDS, Problem, choose
from dqc.backends.check import Trial
from dqc.backends.refusals import Cause, Refusal
from dqc.compile import inductor_patch
from dqc.errors import DqcError
from dqc.io.cache import cache_folder
from dqc.quant_methods import METHODS, spec_for
from dqc.tools.environment import describe_environment
from dqc.tools.metrics.backbone import HOW_TO_SUPPLY, find_backbone
from dqc.tools.metrics.perceptual import Lpips

FEATURES = 1024


class MethodHealth(BaseModel):
    method: str
    kernel: str
    native: bool
    # Backend -> None if it passed its check against the reference, else what was wrong.
    checks: dict[str, str | None]
    # Backend -> why it cannot run this method here.
    refusals: dict[str, str]
    why_not_native: str | None


class Health(BaseModel):
    environment: dict[str, str]
    methods: list[MethodHealth]
    inductor_patch: str
    cxx_compiler: str
    lpips: str
    cache: str


def examine(device: torch.device) -> Health:
    """It downloads nothing."""
    specs = [*map(spec_for, METHODS), spec_for("int8", "none")]
    problems = [Problem(spec, FEATURES, FEATURES, torch.bfloat16, device, not spec.activations) for spec in specs]
    needed = inductor_patch.is_applied() or inductor_patch.is_needed()
    return Health(
        environment=describe_environment(device),
        methods=list(map(_method, problems)),
        inductor_patch="needed on this torch; compile_blocks applies it" if needed else "not needed on this torch",
        cxx_compiler=cxx_compiler() or "none. Install g++ for the fast CPU kernels, and to compile on a CPU",
        lpips=_lpips(),
        cache=str(cache_folder()),
    )


def cxx_compiler() -> str | None:
    return shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0])


def _method(problem: Problem) -> MethodHealth:
    refusals = {name: refusal for name, backend in BACKENDS.items() if (refusal := backend.refusal(problem))}
    trial, chosen = Trial.of(problem), choose(problem)
    checks = {name: trial.fault(BACKENDS[name]) for name in BACKENDS if name not in (*refusals, "reference")}
    return MethodHealth(
        method=problem.spec.label,
        kernel=chosen.name,
        native=chosen.native,
        checks=checks,
        refusals={name: str(refusal) for name, refusal in refusals.items()},
        why_not_native=None if chosen.native else _why_not_native(problem, checks, refusals),
    )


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
