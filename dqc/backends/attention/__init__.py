"""Choose what runs a quantized or a sparse attention, by a race on the first call of each kind and size.

The contenders are dqc's kernel, other projects' if they are installed, and the exact kernel that the host would have
used. To quantize, a CPU runs the reference, which is slower than exact attention but predicts a GPU's picture.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dqc.backends import timing
from dqc.backends.attention import kernels, sparse_kernels
from dqc.backends.attention.problem import (
    SPARSE,
    TILE,
    AttentionKernel,
    AttentionProblem,
    Mode,
    Operands,
    exact_attention,
    fault,
)
from dqc.backends.race import UNQUANTIZED, Race, Result
from dqc.errors import DqcError, RunError, suggest, warn_once
from dqc.kernels.attention import reference_attention
from dqc.kernels.operator import operator

REFERENCE, EXACT = "reference (emulated)", "exact attention"
TORCH = "torch"
# Quantizing or skipping must be worth its error.
CLEAR_WIN = 0.95
# Of a head, for questions about no call in particular.
USUAL_WIDTH = 128


@dataclass(frozen=True)
class HostKernel(AttentionKernel):
    """The exact attention that would run without dqc."""

    name: str
    function: Callable[[Operands], Tensor]
    is_exact = True

    def refusal(self, problem: AttentionProblem) -> None:
        return None

    def attend(self, operands: Operands, mode: Mode) -> Tensor:
        return self.function(operands)

    @property
    def label(self) -> str:
        return self.name


class Size(NamedTuple):
    """Each count as its length in bits, so that calls within a factor of two share a race."""

    heads: int
    queries: int
    keys: int
    # A kernel may be right only when the keys fill its tiles, as SageAttention 1 is.
    fills_tiles: bool
    # Of a sparse call: its work, in tenths of exact attention's.
    work: int

    @classmethod
    def of(cls, operands: Operands, mode: Mode) -> Size:
        batch, heads, queries, _ = operands.query.shape
        keys = operands.key.shape[2]
        bits = (batch * heads).bit_length(), queries.bit_length(), keys.bit_length()
        if isinstance(mode, str):
            return cls(*bits, fills_tiles=keys % TILE == 0, work=10)
        return cls(*bits, fills_tiles=False, work=round(10 * mode.work))

    def distance(self, other: Size) -> int:
        return sum(abs(first - second) for first, second in zip(self, other, strict=True))


# An operator's arguments cannot hold a function, so a host lists its kernel here, and passes the key.
HOSTS = {TORCH: HostKernel(EXACT, exact_attention)}
# A sparse call's host may be quantized attention, which races too.
_racing = threading.RLock()
_winners: defaultdict[tuple[AttentionProblem, str], dict[Size, AttentionKernel]] = defaultdict(dict)


def empty_output(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@operator(empty_output)
def quantized_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, mode: str,
    host: str = TORCH,
) -> Tensor:  # fmt: skip
    """As `reference_attention`. The choice is made in here, so a compiled graph serves every length."""
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        if query.device.type == "cpu":
            return reference_attention(query, key, value, mask, is_causal, scale, mode)
        return run_winner(Operands(query, key, value, mask, is_causal, scale), mode, host)


def run_winner(operands: Operands, mode: Mode, host: str) -> Tensor:
    query, key, value = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in operands[:3])
    operands = operands._replace(query=query, key=key, value=value)
    problem = AttentionProblem.of(operands, mode if isinstance(mode, str) else SPARSE)
    kernel = _winners[problem, host].get(Size.of(operands, mode)) or _choose(problem, host, operands, mode)
    return kernel.attend(operands, mode).contiguous()


def contenders(problem: AttentionProblem) -> list[AttentionKernel]:
    """All but the host's, in the order that they are expected to win. DQC_ATTENTION may name those to keep."""
    quantized: list[AttentionKernel] = [*kernels.PEERS, *kernels.TRITON_TILINGS]
    sparse = [*(peer for peer in kernels.PEERS if peer.is_exact), *sparse_kernels.KERNELS]
    everyone = sparse if problem.mode == SPARSE else quantized
    known = list(dict.fromkeys(kernel.family for kernel in (*quantized, *sparse)))
    pin = os.environ.get("DQC_ATTENTION", "").lower().replace(",", " ").split()
    if name := next((name for name in pin if name not in known), None):
        raise DqcError(f"DQC_ATTENTION names no kernel {name!r}.{suggest(name, known)} Known: {', '.join(known)}.")
    return [kernel for kernel in everyone if kernel.family in (pin or known) and kernel.refusal(problem) is None]


def kernel_label(mode: str, dtype: torch.dtype, device: torch.device) -> str:
    """What has run this mode on the device, or else what is likely to."""
    if device.type == "cpu" and mode != SPARSE:
        return REFERENCE
    used = {
        kernel.label
        for (problem, _), winners in list(_winners.items())
        if (problem.mode, problem.device) == (mode, device)
        for kernel in list(winners.values())
    }
    willing = contenders(AttentionProblem(mode, dtype, device, USUAL_WIDTH, USUAL_WIDTH))
    return ", ".join(sorted(used)) or next((kernel.label for kernel in willing if not kernel.is_exact), EXACT)


def forget_choices() -> None:
    """Drop what this process remembers. What is on disk stays."""
    _winners.clear()


def _choose(problem: AttentionProblem, host: str, operands: Operands, mode: Mode) -> AttentionKernel:
    winners, size = _winners[problem, host], Size.of(operands, mode)
    is_recording = problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    # `compile_blocks` sets this for `forbid_recompiles`, which promises that no request stalls.
    if winners and (is_recording or torch._dynamo.config.error_on_recompile):
        checked = [raced for raced in list(winners) if size.fills_tiles or not raced.fills_tiles]
        return winners[min(checked, key=size.distance)] if checked else HOSTS[host]
    if problem.mode == SPARSE and torch._dynamo.config.error_on_recompile:
        warn_once(
            f"sparse_attention runs as {HOSTS[host].label}, because its kernel would have to compile, which is "
            "forbidden. Add a request of this kind and size to the warm-up."
        )
        return HOSTS[host]
    if is_recording:
        raise RunError("Attention's kernels cannot be timed while a CUDA graph is recorded. Call dqc.warm_up first.")
    with _racing:
        if size not in winners:
            winners[size] = _race(problem, HOSTS[host], operands, mode)
    return winners[size]


def _race(problem: AttentionProblem, host: HostKernel, operands: Operands, mode: Mode) -> AttentionKernel:
    """The times are those of this very call, with its lengths, its strides and its mask."""
    others = {kernel.name: kernel for kernel in contenders(problem)}
    entrants = {UNQUANTIZED: host, **others}
    lengths = operands.query.shape[2], operands.key.shape[2]

    def check(name: str) -> str | None:
        if found := fault(problem, entrants[name], *lengths):
            return found
        entrants[name].attend(operands, mode)  # A kernel may raise or hang only at the real size.
        return None

    def seconds(name: str) -> float:
        return timing.seconds(lambda: entrants[name].attend(operands, mode), problem.device)

    releases = [kernel.release() for kernel in others.values()]
    race_key = repr(problem), Size.of(operands, mode), host.name, releases
    race = Race(problem.device, race_key, list(others), check, seconds)
    try:
        if problem.mode == SPARSE and problem.device.type != "cpu":
            host.attend(operands, mode)  # Its own race, if it has one, cannot start under this one's lock.
        result = race.result()
    except torch.OutOfMemoryError:
        warn_once(f"{problem.title} runs as {host.label}: {problem.device} had no room to try its kernels.")
        return host
    for name, found in result.faults.items():
        warn_once(f"The attention kernel {name} failed its check on {problem.device}: {found.text}.")
    return entrants[_winner(problem, entrants, result, lengths)]


def _winner(
    problem: AttentionProblem, entrants: dict[str, AttentionKernel], result: Result, lengths: tuple[int, int]
) -> str:
    exact = result.fastest([name for name in entrants if entrants[name].is_exact], problem.device) or UNQUANTIZED
    quantized = result.fastest([name for name in entrants if not entrants[name].is_exact], problem.device)
    if quantized and result.seconds[quantized] < CLEAR_WIN * result.seconds[exact]:
        return quantized
    if quantized:
        why = "that is faster for {} queries and {} keys".format(*lengths)
    elif problem.mode == SPARSE:
        why = "no sparse kernel took the call and passed its check"
    elif refusal := kernels.own_kernel_refusal(problem):
        why = f"dqc's kernel {refusal}"
    else:
        why = "no quantized kernel took the call and passed its check"
    warn_once(f"{problem.title} runs as {entrants[exact].label} on {problem.device}, because {why}.")
    return exact
