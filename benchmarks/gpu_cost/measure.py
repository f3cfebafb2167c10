"""One block, compiled for one card: each launch, the bytes that it moves, and its machine code."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dqc
from benchmarks.ahead_of_time import CARDS, Launch, compiling_for
from benchmarks.gpu_cost import blocks
from benchmarks.gpu_cost.pretend_card import GeneratedKernel, OperatorCall, pretend_card, schedule_of
from dqc.compile.regional import with_plain_layout
from dqc.kernels.gpu.launch import Card

# Whatever has another name counts as traffic.
MATMUL_OR_ATTENTION = re.compile(r"(^|_)(mm|addmm|bmm|matmul|attention)(_|$)")


@dataclass(frozen=True)
class Kernel:
    """One launch. A vendor's kernel shows no machine code, and a matmul's loop has no count for each value."""

    name: str
    is_matmul: bool
    megabytes: float
    spilled_bytes: int | None = None
    instructions_per_value: float | None = None


def measure(name: str, method: str, capability: int, machine_code: bool) -> dict[str, Any]:
    card = CARDS[capability]
    model, block, call = blocks.build(name)
    kernels: list[Kernel] = []
    with pretend_card(card) as mode, warnings.catch_warnings(action="ignore"):
        blocks.put_on_card(model, method, mode)
        dqc.compile_blocks(model, fullgraph=True)
        args, kwargs = tree_map_only(Tensor, lambda x: blocks.on_card(_handed_over(x, kernels), mode), call)
        for step in schedule_of(lambda: block(*args, **kwargs)):
            count = _generated if isinstance(step, GeneratedKernel) else _operator
            kernels += count(step, card, machine_code)  # type: ignore[arg-type]
    others = [kernel for kernel in kernels if not kernel.is_matmul]
    # That of the kernel that moves the most, since a small one's count is nearly all set-up.
    largest = max(others, key=lambda kernel: kernel.megabytes)
    return {
        "block": name if capability == 90 else f"{name}-sm{capability}",
        "method": method,
        "card": f"sm{capability}",
        "megabytes": round(sum(kernel.megabytes for kernel in others), 1),
        "launches": len(kernels),
        "spilled_bytes": sum(kernel.spilled_bytes or 0 for kernel in kernels) if machine_code else None,
        "instructions_per_value": largest.instructions_per_value,
        "kernels": [asdict(kernel) for kernel in kernels],
    }


def _handed_over(x: Tensor, kernels: list[Kernel]) -> Tensor:
    """The input as the graph gets it. If `compile_blocks` has to copy it first, that counts too."""
    # Memory that is never touched costs nothing.
    storage = torch.empty(x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype)
    given = storage.as_strided(x.shape, x.stride(), x.storage_offset())
    if (plain := with_plain_layout(given)).data_ptr() != given.data_ptr():
        kernels.append(Kernel("copy of an input", False, _megabytes([given, plain])))
    return plain


def _generated(kernel: GeneratedKernel, card: Card, machine_code: bool) -> Iterator[Kernel]:
    """Inductor times several configurations on the card. This takes its first that does not spill."""
    spilled = instructions = None
    for compiled, block_sizes in kernel.variants() if machine_code else ():
        launch = Launch(card, None, (1,), (), {})
        launch.compiled = compiled
        spilled, instructions = launch.spilled_bytes, round(launch.instructions_per(math.prod(block_sizes.values())), 1)
        if not spilled:
            break
    yield Kernel(kernel.name, False, kernel.bytes_moved / 1e6, spilled, instructions)


def _operator(call: OperatorCall, card: Card, machine_code: bool) -> Iterator[Kernel]:
    """dqc's operators run their real launchers, so that every launch and copy inside them is seen."""
    if call.op.namespace != "dqc":
        yield from _torch_kernel(call)
        return
    checked = mock.patch("dqc.kernels.fusion.check.is_sound", return_value=True)  # It runs once, and needs values.
    with compiling_for(card.capability) as launches, checked, _Recording() as inner:
        call.op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *call.args, **call.kwargs)
    for own in inner.calls:
        yield from _torch_kernel(own)
    for launch in launches:
        is_matmul, tensors = bool(MATMUL_OR_ATTENTION.search(launch.name)), _tensors(launch.arguments)
        spilled = launch.spilled_bytes if machine_code else None
        values = max(tensor.numel() for tensor in tensors)
        instructions = round(launch.instructions_per(values), 1) if machine_code and not is_matmul else None
        yield Kernel(f"dqc {launch.name.lstrip('_')}", is_matmul, _megabytes(tensors), spilled, instructions)


def _torch_kernel(call: OperatorCall) -> Iterator[Kernel]:
    name = call.op.overloadpacket.__name__
    if not call.op.is_view and "empty" not in name:
        tensors = _tensors((call.args, call.kwargs, call.result))
        yield Kernel(f"torch {name.lstrip('_')}", bool(MATMUL_OR_ATTENTION.search(name)), _megabytes(tensors))


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[OperatorCall] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.calls.append(OperatorCall(op, args, kwargs, result))
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _megabytes(tensors: list[Tensor]) -> float:
    """A dimension that is broadcast is read once."""
    counts = (math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride) for x in tensors)
    return sum(count * x.element_size() for count, x in zip(counts, tensors, strict=True)) / 1e6
