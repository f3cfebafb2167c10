"""Compile each kind of block once, and let every block of that kind run the result."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import dlpack

from dqc.compile import inductor_patch
from dqc.compile.adapters import AdapterWatch
from dqc.compile.cache import ArtefactCache
from dqc.compile.compiler import Compiler, CompileStats
from dqc.errors import DqcError

if TYPE_CHECKING:
    from dqc.compile.passes import Rewrite

# In bytes. Inductor's kernels assume it of their inputs.
ALIGNMENT = 16


def compile_regions(
    blocks: Iterable[nn.Module],
    fallback: bool = False,
    cuda_graphs: bool = False,
    cache: Path | None = None,
    rewrites: tuple[Rewrite, ...] = (),
    **options: Any,
) -> CompileStats:
    """Inductor runs `rewrites` on each graph. Nothing is changed until every block is known to be fit."""
    blocks = list(blocks)
    slots = [_slots(block) for block in blocks]
    for block in blocks:
        _require_traceable(block, cuda_graphs)
    artefacts = ArtefactCache(cache, _describe(blocks, options)) if cache else None
    compiler = Compiler(blocks, options, fallback, cuda_graphs, artefacts, rewrites)
    inductor_patch.apply()
    for block, own in zip(blocks, slots, strict=True):
        forward = CompiledForward(block, compiler)
        for holder, key in own:
            holder[key] = forward
    return compiler.stats


class CompiledForward:
    """Takes the place of one block's `forward`, beneath every hook.

    It holds the block as plain state, so a deep copy runs the copy's weights; a closure would run the original's.
    """

    def __init__(self, block: nn.Module, compiler: Compiler) -> None:
        self.block, self.compiler, self.adapters = block, compiler, AdapterWatch(block)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The whole model is being compiled around this block.
            return type(self.block).forward(self.block, *args, **kwargs)
        args = tuple(map(with_plain_layout, args))
        kwargs = {name: with_plain_layout(value) for name, value in kwargs.items()}
        return self.compiler.run(self.block, self.adapters.sees_any(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """cache-dit and diffusers' hooks recognize a block by its signature."""
        return inspect.signature(types.MethodType(type(self.block).forward, self.block))


def _describe(blocks: list[nn.Module], options: dict[str, Any]) -> str:
    """A block prints its layers with their sizes and methods, so this covers the plan."""
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.backends.cpu.get_cpu_capability()
    return repr((device, sorted(set(map(repr, blocks))), sorted(options.items())))


def _require_traceable(block: nn.Module, cuda_graphs: bool) -> None:
    def hooks(module: nn.Module) -> list[str]:
        return list(getattr(getattr(module, "_diffusers_hook", None), "hooks", ()))

    for module in block.modules():
        offloads = getattr(getattr(module, "_hf_hook", None), "offload", False) or "group_offloading" in hooks(module)
        if offloads and module is not block:
            raise DqcError(
                "Sequential and leaf-level offloading move weights inside each block, which breaks its graph at "
                "every layer. To compile, use model offloading or block-level group offloading."
            )
        if cuda_graphs and (offloads or not all(parameter.is_cuda for parameter in module.parameters(False))):
            raise DqcError("CUDA graphs need weights that stay on a GPU. Move the model there, and do not offload it.")


def with_plain_layout(value: Any) -> Any:
    """One block's output is often a slice, unlike the first block's input, and would get a graph of its own."""
    if type(value) is not Tensor or value.requires_grad:
        return value
    if value.ndim > 3 and not value.is_contiguous():  # Channels last, which convolutions prefer.
        return value
    if value.storage_offset() and _can_start_anew(value):
        value = dlpack.from_dlpack(dlpack.to_dlpack(value))  # The same memory, with no offset and no copy.
    elif value.storage_offset() or not value.is_contiguous():
        value = value.clone(memory_format=torch.contiguous_format)
    return value.view(-1).view(value.shape).data  # A batch of one may have any stride, and Dynamo would see it.


def _can_start_anew(value: Tensor) -> bool:
    is_addressable = (value.is_cpu or value.is_cuda) and not value.is_conj()
    return is_addressable and value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0


def _slots(block: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The places that hold the block's own `forward`: the block itself, or the innermost of its hooks."""
    name = type(block).__name__
    if not isinstance(type(block).forward, types.FunctionType):
        raise DqcError(f"The forward of {name} is not a Python function, so it cannot be compiled.")
    if "forward" not in vars(block) and block._compiled_call_impl is None:
        return [(vars(block), "forward")]
    # accelerate keeps it on the block; diffusers, in its hook registry.
    holders: list[Any] = [vars(block), *map(vars, getattr(getattr(block, "_diffusers_hook", None), "_fn_refs", ()))]
    held = [(holder, key, value) for holder in holders for key, value in holder.items() if "forward" in key]
    if block._compiled_call_impl is not None or any(isinstance(value, CompiledForward) for _, _, value in held):
        raise DqcError(f"{name} is already compiled. Compile a model once, after everything else that changes it.")
    own = types.MethodType(type(block).forward, block)
    if slots := [(holder, key) for holder, key, value in held if value == own]:
        return slots
    raise DqcError(f"Something has replaced the forward of {name}. Call dqc.compile_blocks before it does.")
