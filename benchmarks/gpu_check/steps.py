"""Time one denoising step of a FLUX.1-dev or a Wan with random weights, each contender in turns with BF16 eager."""

from __future__ import annotations

import copy
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import dqc
from benchmarks.gpu_check.failures import noting_failure
from benchmarks.gpu_check.results import Row
from dqc.backends.hardware import best_device
from dqc.backends.timing import time_in_turns
from dqc.generation.offload import offload_model, offload_pipeline
from dqc.io.words import Offload
from dqc.kernels.probation import synchronize
from dqc.models.inventory import weight_bytes
from dqc.plan import Plan
from dqc.tools.bench.run import installed_peers
from dqc.tools.bench.workloads import ARCHITECTURES
from dqc.tools.metrics.tensors import tensor_error

ROUNDS = 5
PROFILED_KERNELS = 40
# FLUX.1-dev in BF16 twice, and its activations. A smaller card gets a share of the blocks.
WHOLE_MODEL_BYTES, ALL_BLOCKS = 60 * 10**9, 57


@dataclass(frozen=True)
class Targets:
    # Over BF16 eager.
    eager_speedup: float | None = None
    compiled_speedup: float | None = None
    compiled_ms: float | None = None
    # Both compiled.
    over_torchao: float | None = None


class StepTimer:
    """Only the baseline and one contender are on the card at a time."""

    def __init__(self, toy: bool, folder: Path, blocks: int | None = None, model: str = "flux") -> None:
        self.toy, self.folder, self.device = toy, folder, best_device()
        if not toy and blocks is None and (free := torch.cuda.mem_get_info()[0]) < WHOLE_MODEL_BYTES:
            blocks = ALL_BLOCKS * free // WHOLE_MODEL_BYTES
        name, self.is_whole = "flux-tiny" if toy else model, blocks is None and not toy
        self.workload = ARCHITECTURES[name].build(name, self.device, torch.bfloat16, None if toy else blocks)
        self.baseline = self.workload.forward(self.workload.model, torch.bfloat16)
        self.expected = self.baseline().cpu()
        self._plan: Plan | None = None
        self._compiled_speedup: float | None = None

    def ours(self, recipe: dict[str, Any], targets: Targets) -> Iterator[Row]:
        speedups = (f"{key} {setting}" for key, setting in recipe.items() if key != "method")
        name = ", ".join([f"dqc {recipe['method']}", *speedups])
        model = self._copy()
        row: Row = {"contender": name}
        with noting_failure(row):
            self._plan = dqc.quantize(model, recipe)
            self._measure(row, model)
            _judge(row, ("× BF16 eager", "≥", targets.eager_speedup))
        yield row
        if "failure" in row:
            return
        row = {"contender": f"{name}, compiled"}
        with noting_failure(row):
            self._measure(row, model, compiled=True)
            self._compiled_speedup = row["× BF16 eager"]
            limit = targets.compiled_ms if self.is_whole else None
            _judge(row, ("× BF16 eager", "≥", targets.compiled_speedup), ("ms", "≤", limit))
        yield row

    def torchao(self, method: str, targets: Targets) -> Iterator[Row]:
        """On the layers that `ours` quantized last."""
        for peer in (peer for peer in installed_peers() if peer.package == "torchao" and self._plan):
            row: Row = {"contender": f"torchao {method}, compiled"}
            with noting_failure(row, "the rival's failure"):
                self._measure(row, peer.quantize(self._copy(), self._plan, method), compiled=True)
                if self._compiled_speedup:
                    row["dqc's lead"] = self._compiled_speedup / row["× BF16 eager"]
                    _judge(row, ("dqc's lead", "≥", targets.over_torchao))
            yield row

    def unquantized(self) -> Iterator[Row]:
        row: Row = {"contender": "BF16, compiled"}
        with noting_failure(row):
            self._measure(row, self._copy(), compiled=True)
        yield row

    def offloaded(self) -> Iterator[Row]:
        """INT8 on the card, under diffusers' block offloading, and under dqc's with no block and half of them kept."""
        resident = self._copy()
        dqc.quantize(resident, "int8")
        expected = self.workload.forward(resident, torch.bfloat16)()
        half = Offload.parse(f"block:{weight_bytes(resident) // 2}B")
        ways: dict[str, Callable[[nn.Module], object]] = {
            "on the card": lambda model: model.to(self.device),
            "diffusers' block offloading": lambda model: offload_model(model, self.device, by_block=True),
            "offload block": lambda model: offload_pipeline(model, Offload.BLOCK, self.device),
            "offload block, half kept": lambda model: offload_pipeline(model, half, self.device),
        }
        resident.cpu()
        for name, place in ways.items():
            row: Row = {"contender": f"dqc int8, {name}"}
            with noting_failure(row):
                place(model := copy.deepcopy(resident))
                self._measure(row, model)
                if not torch.equal(self.workload.forward(model, torch.bfloat16)(), expected):
                    raise FloatingPointError("offloading changed the output")
            yield row

    def _copy(self) -> nn.Module:
        torch.compiler.reset()  # Its graphs hold the last contender.
        gc.collect()
        return copy.deepcopy(self.workload.model)

    def _measure(self, row: Row, model: nn.Module, compiled: bool = False) -> None:
        if compiled:  # A CPU takes longer to compile a toy than a GPU's host takes for the real thing.
            dqc.compile_blocks(model, backend="eager" if self.toy else "inductor")
        forward, start = self.workload.forward(model, torch.bfloat16), time.perf_counter()
        if (error := tensor_error(self.expected, forward().cpu())) is None:
            raise FloatingPointError("the output holds NaN or Inf")
        first_call_seconds = time.perf_counter() - start
        timings = time_in_turns({"BF16": self.baseline, "own": forward}, self.device, ROUNDS)
        theirs, ours = (timing.seconds * 1e3 for timing in timings.values())
        row |= {"ms": ours, "BF16 eager ms": theirs, "× BF16 eager": theirs / ours, "H100 target": None}
        row |= {"error %": 100 * error.relative_l2, "first call s": first_call_seconds}
        kernels = Counter(layer.kernel for layer in dqc.plan_of(model) if layer.method != "none")
        row |= {"blocks": None if self.is_whole else self.workload.description}
        row |= {"kernels": ", ".join(f"{count} {kernel}" for kernel, count in kernels.items()) or None}
        with noting_failure(row, "the profiler's failure"), (self.folder / "profile.txt").open("a") as file:
            file.write(f"{row['contender']}: {_profile(forward, self.device)}\n")


def _judge(row: Row, *targets: tuple[str, str, float | None]) -> None:
    """A missed target is a figure, not a failure."""
    verdicts = []
    for column, sign, bound in targets:
        if bound is not None:
            is_met = row[column] >= bound if sign == "≥" else row[column] <= bound
            verdicts.append(f"{column} {sign} {bound}: {'met' if is_met else 'MISSED'}")
    row["H100 target"] = "; ".join(verdicts) or None


def _profile(forward: Callable[[], Tensor], device: torch.device) -> str:
    """One step by kernel, the dearest first. On a CPU, operators stand for kernels."""
    on_card = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_card else ProfilerActivity.CPU]) as profiler:
        forward()
        synchronize(device)
    costs = [
        (microseconds / 1e3, event.count, event.key)
        for event in profiler.key_averages()
        if (microseconds := event.self_device_time_total if on_card else event.self_cpu_time_total)
    ]
    total = sum(ms for ms, _, _ in costs)
    lines = [f"{total:.1f} ms in {sum(count for _, count, _ in costs)} kernels", "      ms  share  calls  kernel"]
    dearest = sorted(costs, reverse=True)[:PROFILED_KERNELS]
    return "\n".join(
        [*lines, *(f"{ms:8.2f} {ms / total:6.1%} {count:6}  {name:.160}" for ms, count, name in dearest), ""]
    )
