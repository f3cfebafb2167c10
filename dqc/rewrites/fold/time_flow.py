"""Find the layers that see nothing but the time, by following the timestep through a model's `forward`.

It needs neither inputs nor weights, and takes every path that the model's settings leave open. A layer is left out if
anything else may reach it, such as a prompt, a class or a second time, or if code that cannot be read may call it.
"""

from __future__ import annotations

import ast
import inspect
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from dqc.rewrites.fold.curve import ACTIVATIONS, LAST_TIMESTEP, Activation, Curve, measure_sinusoid
from dqc.rewrites.fold.expressions import DeadEndError, Observer, UnreadableError
from dqc.rewrites.fold.interpreter import LONGEST_LOOP, definition, interpret
from dqc.rewrites.fold.values import UNKNOWN, Tracked, Unknown, Value, Variables, is_known, is_same, leaves

logger = logging.getLogger(__name__)

TIMESTEP_NAMES = ("timestep", "timesteps", "t")
# They keep a tensor's values. One that cut or joined its rows would change their width, which each layer checks.
REARRANGEMENTS = {
    *("to", "type", "type_as", "float", "clone", "contiguous", "detach", "getitem", "chunk", "split"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat", "repeat_interleave"),
}
# They call no module that they are given.
INSPECTIONS = {"get_parameter_dtype", "get_parameter_device", "parameters", "buffers", "isinstance", "hasattr", "len"}
PURE_BUILTINS = (isinstance, hasattr, len, range)
SEQUENCE_BUILTINS = (enumerate, zip, reversed, list, tuple)
ACTIVATION_MODULES: dict[type, Activation] = {nn.SiLU: F.silu, nn.Mish: F.mish, nn.ReLU: F.relu, nn.GELU: F.gelu}
# UNets multiply by these to give each sample the timestep.
ONES = Unknown()


@dataclass(frozen=True)
class Time(Tracked):
    """Timesteps, times a number."""

    factor: float


def time_only_layers(model: nn.Module) -> dict[str, Curve]:
    """Each linear layer whose inputs all lie on one curve, after the embedder that makes it."""
    flow = _Flow(model, volatile={"training"})
    try:
        before = set(flow.volatile)
        flow.follow()
        if flow.volatile != before:  # It had read attributes that it then turned out to set.
            flow = _Flow(model, flow.volatile)
            flow.follow()
    except Exception:  # Reading a model's attributes runs its code, which may raise anything.
        logger.debug("The time cannot be followed through %s.", type(model).__name__, exc_info=True)
        return {}
    return flow.findings()


class _Flow(Observer):
    def __init__(self, model: nn.Module, volatile: set[str]) -> None:
        self.model, self.volatile = model, volatile
        self.names = {module: name for name, module in model.named_modules()}
        self.inputs: defaultdict[nn.Module, list[Value]] = defaultdict(list)
        self.outputs: defaultdict[nn.Module, list[Value]] = defaultdict(list)
        # Modules that may be called with anything, and so may all inside them.
        self.lost: set[nn.Module] = set()
        self.overwritten: set[Curve] = set()
        self.is_unit_time = False

    def follow(self) -> None:
        forward = inspect.unwrap(type(self.model).forward)
        name = next((name for name in TIMESTEP_NAMES if name in inspect.signature(forward).parameters), None)
        if name is None:
            raise UnreadableError
        self.is_unit_time = _is_said_to_end_at_one(name, ast.get_docstring(definition(forward.__code__)) or "")
        interpret(self, forward, [self.model], {name: Time(1)}, is_open=True)

    def findings(self) -> dict[str, Curve]:
        lost = {inner for module in self.lost for inner in module.modules()}

        def only(seen: dict[nn.Module, list[Value]], name: str) -> Value:
            module = self.model.get_submodule(name)
            first, *others = seen[module]
            return first if module not in lost and all(is_same(first, other) for other in others) else UNKNOWN

        def is_sound(curve: Value) -> bool:
            if not isinstance(curve, Curve) or curve.embedder is None or any(map(curve.comes_from, self.overwritten)):
                return False
            return all(isinstance(only(self.outputs, name), Curve) for name in (curve.sinusoid, curve.embedder))

        curves = {self.names[layer]: only(self.inputs, self.names[layer]) for layer in self.inputs}
        return {name: curve for name, curve in curves.items() if is_sound(curve)}

    def lose(self, value: Value) -> Unknown:
        for leaf in leaves(value):
            owner = leaf.__self__ if inspect.ismethod(leaf) else leaf
            if isinstance(owner, nn.Module):
                self.lost.add(owner)
        return UNKNOWN

    def overwrite(self, value: Value) -> None:
        self.overwritten.update(leaf for leaf in leaves(value) if isinstance(leaf, Curve))

    def method(self, tensor: Tracked, name: str, args: tuple[Value, ...]) -> Value:
        if name in ("is_", "is_not"):
            return name == "is_not" if None in args else UNKNOWN
        if name.endswith("_"):
            self.overwrite(tensor)
        if name in REARRANGEMENTS and args[0] is tensor:
            picks_columns = name == "getitem" and isinstance(args[1], tuple) and not is_known(args[1])
            return UNKNOWN if picks_columns else tensor
        if isinstance(tensor, Time) and (name == "mul" or (name == "truediv" and args[0] is tensor)):
            number = args[1] if args[0] is tensor else args[0]
            if number is ONES:
                return tensor
            if isinstance(number, int | float) and (number or name == "mul"):
                return Time(tensor.factor * number if name == "mul" else tensor.factor / number)
        return self.lose(args)

    def call(self, function: Value, args: tuple[Value, ...], kwargs: Variables, is_open: bool) -> Value:
        if function is None:
            raise DeadEndError
        if isinstance(function, nn.Module):
            result = self._call_module(function, args, kwargs, is_open)
            self.outputs[function].append(result)
            return result
        if function is getattr and len(args) > 1 and isinstance(args[1], str) and is_known(args[0]):
            return self.attribute(*args)
        if function in (*PURE_BUILTINS, *SEQUENCE_BUILTINS) and is_known(args) and is_known(kwargs):
            with suppress(TypeError, ValueError):
                result = function(*args, **kwargs)
                if function in PURE_BUILTINS:
                    return result
                if all(len(arg) <= LONGEST_LOOP for arg in args if isinstance(arg, range)):
                    return tuple(result)
        if getattr(function, "__name__", None) in INSPECTIONS:
            return UNKNOWN
        if inspect.isfunction(getattr(type(function), "__call__", None)) and not isinstance(function, type):  # noqa: B004
            function = function.__call__  # Such as an attention processor.
        owner = [function.__self__] if inspect.ismethod(function) else []
        code = function.__func__ if owner else function
        if not inspect.isfunction(code) or code.__module__.partition(".")[0] == "torch":
            return self._call_library(function, args, kwargs)
        if any(isinstance(leaf, Tracked | nn.Module) for leaf in leaves((owner, args, kwargs))):
            return self._enter(code, (*owner, *args), kwargs, is_open)
        return UNKNOWN

    def _call_library(self, function: Value, args: tuple[Value, ...], kwargs: Variables) -> Value:
        first = args[0] if args else None
        if getattr(function, "__name__", "").endswith("_") or kwargs.keys() & {"inplace", "out"}:
            self.overwrite((args, kwargs))
        elif function in ACTIVATIONS.values() and isinstance(first, Curve) and len(args) == 1 and not kwargs:
            return first.through_activation(function)
        elif function in (torch.ones, torch.ones_like):
            return ONES
        elif function is torch.chunk and isinstance(first, Tracked):
            return first
        elif function in (torch.tensor, torch.as_tensor, torch.cat, torch.stack):
            times = list(leaves(first))
            if times and all(isinstance(time, Time) and time.factor >= 0 for time in times):
                return max(times, key=lambda time: time.factor)
        return self.lose((function, args, kwargs))

    def _enter(self, function: Callable[..., Any], args: tuple[Value, ...], kwargs: Variables, is_open: bool) -> Value:
        try:
            return interpret(self, function, args, kwargs, is_open)
        except UnreadableError:
            self.overwrite((args, kwargs))
            return self.lose((args, kwargs))

    def _call_module(self, module: nn.Module, args: tuple[Value, ...], kwargs: Variables, is_open: bool) -> Value:
        given = [*args, *kwargs.values()]
        if not any(isinstance(leaf, Tracked) for leaf in leaves(given)):
            return self.lose((module, given))
        is_wrapped = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
        if is_wrapped or module not in self.names or getattr(module, "inplace", False):
            self.overwrite(given)
            return self.lose((module, given))
        if len(given) == 1 and not module._modules and (result := self._call_leaf(module, given[0])):
            return result
        result = self._enter(type(module).forward, (module, *args), kwargs, is_open)
        return result.leaving(self.names[module]) if isinstance(result, Curve) else result

    def _call_leaf(self, module: nn.Module, value: Value) -> Value:
        """None if it is to be read like any other module."""
        if type(module) is nn.Identity:
            return value
        if isinstance(value, Curve) and type(module) is nn.Linear and module.in_features == value.width:
            self.inputs[module].append(value)
            return value.through_layer(self.names[module], module.out_features)
        is_exact = getattr(module, "approximate", "none") == "none"
        if isinstance(value, Curve) and type(module) in ACTIVATION_MODULES and is_exact:
            return value.through_activation(ACTIVATION_MODULES[type(module)])
        if type(module).__module__.startswith("torch."):
            return self.lose(module)
        if isinstance(value, Time) and (sinusoid := measure_sinusoid(module)):
            width, frequency = sinusoid
            # Timesteps end at 1 or at 1,000, and models scale the former up. In any other case, nobody knows.
            speed = value.factor * frequency
            if 0 < speed <= 1 or speed == LAST_TIMESTEP:
                last = value.factor if self.is_unit_time else LAST_TIMESTEP / frequency
                return Curve(self.names[module], last, width)
        return None


def _is_said_to_end_at_one(name: str, docstring: str) -> bool:
    """Only its documentation tells a model that takes timesteps up to 1 from one that takes them up to 1,000."""
    entry = re.search(rf"^( *){name} \(.*\n((?:\1 +.*\n?)*)", docstring, re.MULTILINE)
    return entry is not None and "[0, 1]" in entry[2] and "1000" not in entry[2]
