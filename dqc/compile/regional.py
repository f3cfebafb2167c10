"""Compile each kind of block once, and let every block of that kind run the result."""

from __future__ import annotations

import inspect
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dqc.compile import inductor_patch
from dqc.errors import DqcError, RunError, first_line

# A UNet's resnets share one `forward` but differ in width. Past its usual limit of 8, Dynamo runs eagerly.
RECOMPILE_LIMIT = 256


@dataclass
class CompileStats:
    """Live counts. Compiling happens during the first calls, so read them after a warm-up."""

    blocks: int
    graphs: int = 0
    seconds: float = 0.0

    def __deepcopy__(self, memo: dict[int, Any]) -> CompileStats:
        return self


def compile_regions(blocks: Iterable[nn.Module], **options: Any) -> CompileStats:
    """Nothing is changed until every block is known to be fit."""
    blocks = list(blocks)
    slots = [_slots(block) for block in blocks]
    stats = CompileStats(len(blocks))
    kinds = {kind: _Kind(kind, {"dynamic": True, **options}, stats) for kind in {type(block) for block in blocks}}
    inductor_patch.apply()
    for block, own in zip(blocks, slots, strict=True):
        forward = CompiledForward(block, kinds[type(block)])
        for holder, key in own:
            holder[key] = forward
    return stats


class CompiledForward:
    """Takes the place of one block's `forward`, beneath every hook.

    It holds the block as plain state, so a deep copy runs the copy's weights; a closure would run the original's.
    """

    def __init__(self, block: nn.Module, kind: _Kind) -> None:
        self.block, self.kind = block, kind

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The whole model is being compiled around this block.
            return type(self.block).forward(self.block, *args, **kwargs)
        args = tuple(map(_plain, args))
        return self.kind.run(self.block, *args, **{name: _plain(value) for name, value in kwargs.items()})

    @property
    def __signature__(self) -> inspect.Signature:
        """cache-dit and diffusers' hooks recognize a block by its signature."""
        return inspect.signature(types.MethodType(type(self.block).forward, self.block))


class _Kind:
    """One block class's compiled `forward`, which takes the block as its first argument."""

    def __init__(self, block_class: type[nn.Module], options: dict[str, Any], stats: CompileStats) -> None:
        self.name, self.stats = block_class.__name__, stats
        self._lock = threading.Lock()
        try:
            self._compiled = torch.compile(_private_copy(block_class.forward), **options)
        except Exception as error:  # torch raises TypeError, RuntimeError and its own kinds at bad options.
            raise DqcError(f"torch.compile refused the options {options}: {first_line(error)}") from error

    def run(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        counters = torch._dynamo.utils.counters["stats"]
        before, start = counters["unique_graphs"], time.perf_counter()
        try:
            with _compiler_settings():
                return self._compiled(block, *args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise RunError(
                f"Compiling {self.name} failed: {first_line(error)}. Run without compiling, or install what it names; "
                "on a CPU, Inductor needs a C++ compiler."
            ) from error
        finally:
            if added := counters["unique_graphs"] - before:
                with self._lock:
                    self.stats.graphs += added
                    self.stats.seconds += time.perf_counter() - start

    def __deepcopy__(self, memo: dict[int, Any]) -> _Kind:
        return self


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Scoped to dqc's own calls, since the process may compile other things."""
    # Floats such as a norm's epsilon never change, and tracing them as inputs doubles the compile time.
    dynamo = {"recompile_limit": RECOMPILE_LIMIT, "specialize_float": True, "suppress_errors": False}
    shapes: Any = torch.fx.experimental._config
    # Otherwise sizes that are equal in the first call, like a square picture's sides, are assumed always to be.
    from torch._inductor import config as inductor

    from dqc.compile.sharing import ShareRepeatedWork

    passes = {} if inductor.post_grad_custom_pre_pass else {"post_grad_custom_pre_pass": ShareRepeatedWork()}
    with torch._dynamo.config.patch(dynamo), shapes.patch(use_duck_shape=False), inductor.patch(passes):
        yield


def _private_copy(function: Any) -> Callable[..., Any]:
    """Dynamo keeps graphs on the code object; a copy keeps this model's apart from every other's."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _plain(value: Any) -> Any:
    """One block's output is often a slice, unlike the first block's input, and would get a graph of its own."""
    if type(value) is not Tensor or value.requires_grad:
        return value
    if value.is_contiguous() and value.storage_offset() == 0:
        return value.view(-1).view(value.shape).data  # A batch of one may have any stride, and Dynamo would see it.
    return value.clone() if value._is_view() else value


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
