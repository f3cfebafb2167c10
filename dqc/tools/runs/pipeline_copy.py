"""Copy a live pipeline with its hooks and adapters, but not its weights, so that the copy can be quantized."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from dqc.errors import DqcError, first_line
from dqc.generation.streaming import is_offloaded_by_block
from dqc.layers import quant_layers
from dqc.models.components import models_of

_CURE = "Quantize or compile a second pipeline yourself, and pass that to compare as a live candidate."


def copy_sharing_weights(pipe: Any) -> Any:
    twin, models = copy.copy(pipe), models_of(pipe)
    if offloaded := [name for name, model in models.items() if is_offloaded_by_block(model)]:
        raise DqcError(
            f"The pipeline's {offloaded[0]} is offloaded by block, so it cannot be copied. Name the model's folder or "
            'hub id instead, with offload="block".'
        )
    # Original's id -> its copy, as `deepcopy` keeps it. One serves all, since offloading's hooks hold other models.
    copies = dict(pair for model in models.values() for pair in _shared_tensors(model))
    for name, model in models.items():
        try:
            vars(twin)[name] = copy.deepcopy(model, copies)
        except Exception as error:  # Whatever a hook holds may refuse to be copied.
            raise DqcError(f"The pipeline's {name} cannot be copied ({first_line(error)}). {_CURE}") from error
    for holder in list(copies.values()):
        for key, value in list(getattr(holder, "__dict__", {}).items()) if not isinstance(holder, type) else ():
            if "forward" in key:
                vars(holder)[key] = _rebound(value, copies)
    return twin


def _shared_tensors(model: nn.Module) -> Iterator[tuple[int, Any]]:
    for weight in model.parameters():
        # A new Parameter keeps a cast from reaching the caller's.
        yield id(weight), nn.Parameter(weight.data, False) if type(weight) is nn.Parameter else weight
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # As `weight_norm` leaves one, which torch cannot copy.
                yield id(value), value.detach()


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` leaves functions as they are, so the closures that hooks wrap `forward` in would run the original."""
    if isinstance(value, functools.partial):
        rebuilt = functools.partial(_rebound(value.func, copies), *_rebound(value.args, copies), **value.keywords)
        return functools.update_wrapper(rebuilt, value)
    if isinstance(value, tuple) and type(value) is tuple:
        return tuple(copies.get(id(item), item) for item in value)
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebound(value.__func__, copies), copies.get(id(value.__self__), value.__self__))
    if isinstance(value, types.FunctionType) and value.__closure__ and id(value) not in copies:
        cells = tuple(types.CellType() for _ in value.__closure__)
        function = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        copies[id(value)] = functools.update_wrapper(function, value)
        for cell, original in zip(cells, value.__closure__, strict=True):
            with suppress(ValueError):  # A cell may be empty.
                cell.cell_contents = _rebound(original.cell_contents, copies)
    return copies.get(id(value), value)


def require_quantized_layers_to_run(pipe: Any) -> None:
    """Code that reaches the original some other way would make the copy score as if quantizing cost nothing."""
    for name, model in models_of(pipe).items():
        if layers := quant_layers(model):
            _watch_first_call(name, model, list(layers.values()))


def _watch_first_call(name: str, model: nn.Module, layers: list[Any]) -> None:
    hooks = ExitStack()
    called: list[Any] = []

    def check(*unused: object) -> None:
        hooks.close()
        if not called:
            raise DqcError(f"A copy of the pipeline's {name} still runs the original's layers. {_CURE}")

    for layer in layers:
        hooks.enter_context(layer.register_forward_pre_hook(lambda *unused: called.append(True)))
    hooks.enter_context(model.register_forward_hook(check))


@contextmanager
def without_adapters(pipe: Any) -> Iterator[None]:
    """Adapters end up around the layers that the block put in, as when they are loaded after quantizing."""
    adapters: list[tuple[nn.Module, str, Any]] = [
        (model, name, module)
        for model in models_of(pipe).values()
        for name, module in model.named_modules()
        if hasattr(module, "base_layer")
    ]
    for model, name, adapter in adapters:
        model.set_submodule(name, adapter.base_layer)
    yield
    for model, name, adapter in adapters:
        adapter.base_layer = model.get_submodule(name)
        model.set_submodule(name, adapter)
