"""Let Dynamo and Inductor generate code for a card that is not here. It leans on torch's private names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils._triton
import triton
from torch import Tensor, fx
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._subclasses import FakeTensorMode

from benchmarks.ahead_of_time import driver_for
from dqc.kernels.gpu.launch import Card

DEVICE = torch.device("cuda", 0)


@dataclass(frozen=True)
class GeneratedKernel:
    """One launch of a kernel that Inductor wrote."""

    name: str
    source: str
    bytes_moved: int

    def variants(self) -> Iterator[tuple[Any, dict[str, int]]]:
        """The compiled kernel and its block sizes, for each configuration that Inductor would time."""
        tuner, compiled, compile = getattr(PyCodeCache.load(self.source), self.name), [], triton.compile
        fixed = {name: int(size) for name, size in re.findall(r"(\w+BLOCK): tl.constexpr = (\d+)", self.source)}

        def keep(*args: Any, **kwargs: Any) -> Any:
            compiled.append(compile(*args, **kwargs))
            return compiled[-1]

        for option in tuner.configs:
            with mock.patch.object(triton, "compile", keep):
                tuner._precompile_config(option)
            yield compiled[-1], fixed | {name: size for name, size in option.kwargs.items() if name.endswith("BLOCK")}


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator that Inductor leaves as it is. Its tensors are on `meta`, at their real sizes."""

    op: Any
    args: Any
    kwargs: Any
    result: Any


class _Generated(BaseException):
    """Carries the schedule out of the compiler, past its error handling, before anything would run."""


@contextmanager
def pretend_card(card: Card) -> Iterator[FakeTensorMode]:
    """Yield the mode in which to make tensors on DEVICE."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:  # While CUDA is still absent, this installs a device guard that does nothing.
        torch.empty(1, device=DEVICE)
    properties = _properties(card)
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": card.name,
        "is_bf16_supported": True,
        "device_count": 1,
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device", "_lazy_init"), 0),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
                if hasattr(owner, name):
                    stack.enter_context(mock.patch.object(owner, name, _answering(answer)))
        # `torch.cuda.is_available` stays false, or Dynamo would ask the driver for the random state.
        stack.enter_context(mock.patch.object(CudaInterface, "is_available", _answering(True)))
        stack.enter_context(mock.patch.object(triton_helpers, "set_driver_to_gpu", _answering(None)))
        stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _flash_attention))
        stack.enter_context(driver_for(card))
        # Padding and constant folding run real kernels, and a cached graph would skip code generation.
        stack.enter_context(config.patch(shape_padding=False, joint_graph_constant_folding=False, fx_graph_cache=False))
        stack.enter_context(config.patch(compile_threads=1))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        torch.utils._triton.has_triton.cache_clear()
        DeviceProperties.create.cache_clear()  # It would keep the first card's.
        yield mode


def schedule_of(call: Callable[[], object]) -> list[GeneratedKernel | OperatorCall]:
    """What the one graph that `call` compiles would run, in order."""

    def stop(graph: GraphLowering) -> None:
        raise _Generated(list(_schedule(graph, graph.codegen()[0].value)))

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", stop), torch.no_grad():
            call()
    except _Generated as generated:
        return generated.args[0]
    raise RuntimeError("The call compiled nothing.")


def _schedule(graph: Any, code: str) -> Iterator[GeneratedKernel | OperatorCall]:
    sources = dict(re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", code, re.DOTALL))
    names = re.findall(r"\b(triton_\w+)\.run\(", code[code.index("def call(") :])
    for node in graph.scheduler.nodes:
        if not node.is_extern() and not isinstance(node, NopKernelSchedulerNode):
            name = names.pop(0)
            yield GeneratedKernel(name, sources[name], _bytes_moved(graph, node))
        elif node.is_extern() and not isinstance(node.node, ir.MultiOutput):
            call = node.node.fx_node
            values = fx.map_arg((call.args, call.kwargs, call), lambda own: _at_real_size(graph, own.meta["val"]))
            yield OperatorCall(call.target, *values)
    if names:
        raise RuntimeError(f"Inductor launches {names}, which its schedule does not explain.")


def _bytes_moved(graph: Any, node: Any) -> int:
    """A kernel pays once for each tensor that it reads, and once for each that it writes."""

    def total(accesses: Any, skipped: set[str]) -> int:
        touched: dict[str, int] = {}
        for access in accesses:
            if access.name not in skipped and type(access).__name__ != "WeakDep":
                touched[access.name] = touched.get(access.name, 0) + _size(graph, access.get_numel())
        sizes = {name: min(count, _size(graph, graph.get_numel(name))) for name, count in touched.items()}
        return sum(count * graph.get_dtype(name).itemsize for name, count in sizes.items())

    # These live only in registers.
    never_stored = {*graph.removed_buffers, *graph.inplaced_to_remove}
    return total(node.read_writes.reads, set(node.get_buffer_names())) + total(node.read_writes.writes, never_stored)


def _at_real_size(graph: Any, value: Any) -> Any:
    if isinstance(value, Tensor):
        shape, strides = ([_at_real_size(graph, size) for size in sizes] for sizes in (value.shape, value.stride()))
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_at_real_size(graph, part) for part in value]
    return _size(graph, value.node.expr) if isinstance(value, torch.SymInt) else value


def _size(graph: Any, expression: Any) -> int:
    return int(graph.sizevars.optimization_hint(expression))


def _answering(answer: Any) -> Any:
    return lambda *args, **kwargs: answer


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Any:
    """torch chooses an attention kernel in C++, by asking the driver."""
    assert attn_mask is None
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, scale=options.get("scale"))[0]


def _properties(card: Card) -> Any:
    major, minor = divmod(card.capability, 10)
    is_geforce = major == 12 or minor != 0
    return SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=1536 if is_geforce else 2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=(24 if is_geforce else 80) << 30,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + 1024,
        L2_cache_size=(72 if is_geforce else 50) << 20,
    )
