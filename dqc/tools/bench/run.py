"""Build each contender, check its output, and time them all in one run."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from dqc import api
from dqc.backends.hardware import best_device, parse_device
from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.errors import DqcError, first_line
from dqc.io import progress
from dqc.planning.recipe import Recipe
from dqc.tools.bench import workloads
from dqc.tools.bench.peers import Peer, installed_peers
from dqc.tools.bench.timing import Timing, time_in_turns
from dqc.tools.bench.workloads import ARCHITECTURES, Workload
from dqc.tools.environment import describe_environment
from dqc.tools.memory import PeakMemory
from dqc.tools.metrics.tensors import tensor_error


class Row(BaseModel):
    name: str
    # Why there are no figures. A NaN output gets no time, since a fast wrong result is no speed-up.
    failure: str | None = None
    timing: Timing | None = None
    # Over each dense baseline, eager: dtype -> ratio.
    speedup: dict[str, float] = {}
    # Of the output, against the first dense baseline's.
    relative_error: float | None = None
    weight_bytes: int = 0
    # The weights, and the most that one forward added.
    peak_memory_bytes: int = 0
    first_call_seconds: float = 0
    kernels: dict[str, int] = {}


class Benchmark(BaseModel):
    workload: str
    dtype: str
    rounds: int
    rows: list[Row]
    environment: dict[str, str]


@dataclass(frozen=True)
class Contender:
    name: str
    dtype: torch.dtype
    # Gets a copy of the dense model.
    change: Callable[[nn.Module], nn.Module] = lambda model: model
    compiled: bool = False


def bench(
    model: str,
    recipes: dict[str, Recipe],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    compile: bool = False,
    peers: Sequence[Peer] | None = None,
    fp32: bool = True,
    rounds: int = 7,
    blocks: int | None = None,
    backend: str | None = None,
    arguments: workloads.Inputs | None = None,
    deadline: float = float("inf"),
) -> Benchmark:
    """`model` is a name in ARCHITECTURES, or a pipeline. No contender starts after `deadline`, a `time.monotonic`."""
    device = parse_device(device or best_device())
    dtype = parse_dtype(dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16))
    if rounds < 1 or (blocks is not None and (blocks < 1 or model not in ARCHITECTURES)):
        raise DqcError(f"--rounds and --blocks must be at least 1, and --blocks is for {', '.join(ARCHITECTURES)}.")
    if model in ARCHITECTURES:
        workload = ARCHITECTURES[model].build(model, device, dtype, blocks)
    else:
        workload = workloads.from_pipeline(model, device, dtype, arguments or {})
    peers = installed_peers() if peers is None else peers
    dense = list(dict.fromkeys([dtype, torch.bfloat16, *([torch.float32] if fp32 else [])]))
    contenders = list(_contenders(workload, recipes, dense, peers, compile, backend))
    with torch.no_grad():
        rows, forwards = _build_all(workload, contenders, device, deadline)
        timings = time_in_turns(forwards, device, rounds)
    baselines = {name: timings[name].seconds for name in map(dtype_name, dense) if name in timings}
    for row in rows:
        if timing := timings.get(row.name):
            row.timing, row.speedup = timing, {name: seconds / timing.seconds for name, seconds in baselines.items()}
    environment = describe_environment(device)
    for peer in peers:
        with suppress(PackageNotFoundError):
            environment[peer.package] = version(peer.package)
    return Benchmark(
        workload=workload.description, dtype=dtype_name(dtype), rounds=rounds, rows=rows, environment=environment
    )


def _contenders(
    workload: Workload,
    recipes: dict[str, Recipe],
    dense: list[torch.dtype],
    peers: Sequence[Peer],
    compile: bool,
    backend: str | None,
) -> Iterator[Contender]:
    def ours(recipe: Recipe, model: nn.Module) -> nn.Module:
        api.quantize(model, recipe, backend=backend)
        return model

    def theirs(peer: Peer, recipe: Recipe, model: nn.Module) -> nn.Module:
        return peer.quantize(model, api.quantize(copy.deepcopy(workload.model), recipe), recipe.method)

    changes: dict[str, Callable[[nn.Module], nn.Module]] = {dtype_name(dense[0]): lambda model: model}
    for name, recipe in recipes.items():
        changes[f"dqc {name}"] = partial(ours, recipe)
        changes |= {f"{p.package} {name}": partial(theirs, p, recipe) for p in peers if recipe.method in p.methods}
    yield from (Contender(dtype_name(dtype), dtype) for dtype in dense)
    yield from (Contender(name, dense[0], change) for name, change in list(changes.items())[1:])
    if compile:
        yield from (Contender(f"{name}, compiled", dense[0], change, True) for name, change in changes.items())


def _build_all(
    workload: Workload, contenders: list[Contender], device: torch.device, deadline: float
) -> tuple[list[Row], dict[str, Callable[[], Tensor]]]:
    rows, forwards, expected = [], {}, None
    with progress.task("Warming up", len(contenders)) as advance:
        for contender in contenders:
            rows.append(row := Row(name=contender.name))
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("there was no time left")
                forward, output = _build(workload, contender, device, row)
                expected = output if expected is None else expected
                if (error := tensor_error(expected, output)) is None:
                    raise FloatingPointError("the output holds NaN or Inf")
                row.relative_error, forwards[row.name] = error.relative_l2, forward
            except Exception as problem:  # One contender's failure is a result, and must not cost the others theirs.
                if type(problem) is DqcError:
                    raise
                row.failure = f"{type(problem).__name__}: {first_line(problem):.200}"
            advance(1)
    return rows, forwards


def _build(
    workload: Workload, contender: Contender, device: torch.device, row: Row
) -> tuple[Callable[[], Tensor], Tensor]:
    model = copy.deepcopy(workload.model)
    if contender.dtype != workload.model.dtype:
        nn.Module.to(model, contender.dtype)
    model = contender.change(model)
    if contender.compiled:
        api.compile_blocks(model)
    forward = workload.forward(model, contender.dtype)
    start = time.perf_counter()
    output = forward().cpu()
    row.first_call_seconds = time.perf_counter() - start
    with PeakMemory(device) as peak:
        forward()
    row.weight_bytes = sum(map(_stored_bytes, model.state_dict().values()))
    row.peak_memory_bytes = row.weight_bytes + peak.bytes - peak.start
    if contender.name.startswith("dqc"):
        row.kernels = Counter(layer.kernel for layer in api.plan_of(model) if layer.spec)
    return forward, output


def _stored_bytes(tensor: Tensor) -> int:
    """torchao's tensors report the dense size, and keep their storage in inner ones."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(_stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.nbytes
