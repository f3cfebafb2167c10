"""Build each contender, check its output, and time it in turns with the baseline. Only those two are held at once."""

from __future__ import annotations

import copy
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from dqc import api
from dqc.backends.hardware import best_device, parse_device
from dqc.backends.timing import Timing, seconds_a_call, time_in_turns
from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.checkpoint.location import Replacements
from dqc.errors import DqcError, first_line
from dqc.io import progress
from dqc.models.roles import Role
from dqc.plan import Plan
from dqc.planning.recipe import Recipe
from dqc.tools.bench import workloads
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
    # From the dense model, which it leaves as it is.
    build: Callable[[nn.Module], nn.Module]
    compiled: bool = False


def bench(
    model: str,
    recipes: dict[str, Recipe],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    compile: bool = False,
    peers: Sequence[Peer] | None = None,
    rounds: int = 7,
    blocks: int | None = None,
    backend: str | None = None,
    arguments: workloads.Inputs | None = None,
    components: Replacements | None = None,
) -> Benchmark:
    """`model` is a name in ARCHITECTURES, or a pipeline."""
    device = parse_device(device or best_device())
    dtype = parse_dtype(dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16))
    if rounds < 1 or (blocks is not None and (blocks < 1 or model not in ARCHITECTURES)):
        raise DqcError(f"--rounds and --blocks must be at least 1, and --blocks is for {', '.join(ARCHITECTURES)}.")
    if model in ARCHITECTURES and components:
        raise DqcError(f"{model} is a shape with random weights. Name a pipeline, or leave --with out.")
    if model in ARCHITECTURES:
        workload = ARCHITECTURES[model].build(model, device, dtype, blocks)
    else:
        workload = workloads.from_pipeline(model, device, dtype, arguments or {}, components)
    peers = installed_peers() if peers is None else peers
    # Nobody serves FP32 on a card, and it would take twice the room.
    dense = list(dict.fromkeys([dtype, torch.bfloat16, *([torch.float32] if device.type == "cpu" else [])]))
    rows = measure(workload, list(contenders(recipes, dense, peers, compile, backend)), device, rounds)
    environment = describe_environment(device)
    for peer in peers:
        with suppress(PackageNotFoundError):
            environment[peer.package] = version(peer.package)
    return Benchmark(
        workload=workload.description, dtype=dtype_name(dtype), rounds=rounds, rows=rows, environment=environment
    )


def contenders(
    recipes: dict[str, Recipe],
    dense: list[torch.dtype],
    peers: Sequence[Peer] = (),
    compile: bool = False,
    backend: str | None = None,
) -> Iterator[Contender]:
    """The first is the baseline: the model as it is, in the first of the `dense` dtypes."""

    def cast(dtype: torch.dtype, model: nn.Module) -> nn.Module:
        return nn.Module.to(_twin(model), dtype)

    def ours(recipe: Recipe, model: nn.Module) -> nn.Module:
        api.quantize(twin := _twin(model), recipe, backend=backend)
        return twin

    def theirs(peer: Peer, recipe: Recipe, model: nn.Module) -> nn.Module:
        plan = api.quantize(_twin(model), recipe)
        return peer.quantize(copy.deepcopy(model), plan, recipe.method)  # It may write into the weights.

    builds: dict[str, Callable[[nn.Module], nn.Module]] = {}
    for name, recipe in recipes.items():
        builds[f"dqc {name}"] = partial(ours, recipe)
        for peer in peers:
            if recipe.method in peer.methods:
                builds[f"{peer.package} {name}"] = partial(theirs, peer, recipe)
    yield Contender(dtype_name(dense[0]), dense[0], _twin)
    yield from (Contender(dtype_name(dtype), dtype, partial(cast, dtype)) for dtype in dense[1:])
    yield from (Contender(name, dense[0], build) for name, build in builds.items())
    if compile:
        builds = {dtype_name(dense[0]): _twin, **builds}
        yield from (Contender(f"{name}, compiled", dense[0], build, compiled=True) for name, build in builds.items())


@torch.no_grad()
def measure(workload: Workload, contenders: list[Contender], device: torch.device, rounds: int) -> list[Row]:
    baseline = workload.forward(workload.model, contenders[0].dtype)
    expected = baseline().cpu()
    rows = [Row(name=contender.name) for contender in contenders]
    speedups: dict[str, float] = {}

    def time_beside_baseline(contender: Contender, row: Row) -> float:
        forward = _warm_up(workload, contender, device, expected, row)
        timings = time_in_turns({contenders[0].name: baseline, row.name: forward}, device, rounds)
        row.timing = timings[row.name]
        return timings[contenders[0].name].seconds / row.timing.seconds

    with progress.task("Timing", len(rows)) as advance:
        for contender, row in zip(contenders, rows, strict=True):
            try:
                speedups[row.name] = time_beside_baseline(contender, row)
            except Exception as problem:  # One contender's failure is a result, and must not cost the others theirs.
                if type(problem) is DqcError:
                    raise
                row.failure = f"{type(problem).__name__}: {first_line(problem):.200}"
            if contender.compiled:
                torch.compiler.reset()  # Its graphs hold the model.
            gc.collect()
            advance(1)
    dense = [name for name in dict.fromkeys(dtype_name(entry.dtype) for entry in contenders) if name in speedups]
    for row in rows:
        if row.timing:
            row.speedup = {name: speedups[row.name] / speedups[name] for name in dense}
    return rows


def _warm_up(
    workload: Workload, contender: Contender, device: torch.device, expected: Tensor, row: Row
) -> Callable[[], Tensor]:
    """Fill in all of the row but its timing, and return the contender's forward."""
    model = contender.build(workload.model)
    if contender.compiled:
        api.compile_blocks(model)
    forward = workload.forward(model, contender.dtype)
    outputs: list[Tensor] = []
    row.first_call_seconds = seconds_a_call(lambda: outputs.append(forward()), device)
    if (error := tensor_error(expected, outputs.pop())) is None:
        raise FloatingPointError("the output holds NaN or Inf")
    row.relative_error = error.relative_l2
    with PeakMemory(device) as peak:
        forward()
    row.weight_bytes = sum(map(stored_bytes, model.state_dict().values()))
    row.peak_memory_bytes = row.weight_bytes + peak.bytes - peak.start
    if contender.name.startswith("dqc"):
        row.kernels = Counter(layer.kernel for layer in api.plan_of(model) if layer.spec)
    return forward


def _twin(model: nn.Module) -> nn.Module:
    """New modules and parameters, on the same storage."""
    shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, shared)


def stored_bytes(tensor: Tensor) -> int:
    """torchao's tensors report the dense size, and keep their storage in inner ones."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.nbytes


def _torchao(model: nn.Module, plan: Plan, method: str) -> nn.Module:
    from torchao import quantization as ao

    both, weights = {
        "int8": (ao.Int8DynamicActivationInt8WeightConfig, ao.Int8WeightOnlyConfig),
        "fp8": (
            lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
            ao.Float8WeightOnlyConfig,
        ),
    }[method]
    with_activations = _names(plan, activations=True)
    # Beside such layers, dqc has weight-only modulation. torchao would only be slower for it, so it keeps BF16 there.
    left_alone = {row.name for row in plan if row.role is Role.MODULATION and with_activations}
    for config, names in ((both(), with_activations), (weights(), _names(plan, activations=False) - left_alone)):
        if hasattr(config, "set_inductor_config"):
            config.set_inductor_config = False  # Those settings are global, and would reach every contender.
        ao.quantize_(model, config, lambda module, name, names=names: name in names and type(module) is nn.Linear)
    return model


def sdnq(model: nn.Module, plan: Plan, method: str, **options: Any) -> nn.Module:
    from sdnq import sdnq_post_load_quant

    return sdnq_post_load_quant(
        model,
        weights_dtype={"fp8": "float8_e4m3fn"}.get(method, method),
        quant_conv=True,
        add_skip_keys=False,
        modules_to_not_convert=[f"{row.name}.weight" for row in plan if not row.spec],
        modules_to_not_use_matmul=[f"{name}.weight" for name in _names(plan, activations=False)],
        **{"use_quantized_matmul": bool(_names(plan, activations=True)), **options},
    )


def _names(plan: Plan, activations: bool) -> set[str]:
    return {row.name for row in plan if row.spec and (row.spec.activations is not None) == activations}


@dataclass(frozen=True)
class Peer:
    """Another tool, applied to the very layers that dqc's plan quantizes, and weight-only where it is."""

    package: str
    quantize: Callable[..., nn.Module]
    methods: tuple[str, ...] = ("int8", "fp8")


def installed_peers() -> list[Peer]:
    return [peer for peer in (Peer("torchao", _torchao), Peer("sdnq", sdnq)) if find_spec(peer.package)]
