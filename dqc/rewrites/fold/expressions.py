"""Python's expressions, on values that may be unknown. They are read from the source, and no tensor is computed."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from dqc.rewrites.fold.values import (
    UNKNOWN,
    Tracked,
    Unknown,
    Value,
    Variables,
    is_changeable,
    is_known,
    is_same,
    truth,
)

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
SEQUENCES = (tuple, range, nn.ModuleList, nn.Sequential)


class UnreadableError(Exception):
    """The code does something that is not followed here."""


class DeadEndError(Exception):
    """The code raises on this path."""


class Observer(ABC):
    """Says what calls and tracked tensors do."""

    # Attributes that change while the model is in use.
    volatile: set[str]

    @abstractmethod
    def call(self, function: Value, args: tuple[Value, ...], kwargs: Variables, is_open: bool) -> Value:
        """`is_open`: it is also given `**keywords` that are unknown."""

    @abstractmethod
    def method(self, tensor: Tracked, name: str, args: tuple[Value, ...]) -> Value:
        """Operators go by their names in `operator`."""

    @abstractmethod
    def lose(self, value: Value) -> Unknown:
        """The value goes where it cannot be followed."""

    @abstractmethod
    def overwrite(self, value: Value) -> None:
        """The value may be changed in place."""

    def held(self, value: Value) -> Value:
        """An object that exists before the call."""
        return self.lose(value) if is_changeable(value) else value

    def attribute(self, owner: Value, name: str, default: Value = UNKNOWN) -> Value:
        if isinstance(owner, Unknown | Tracked):
            return UNKNOWN
        value = getattr(owner, name, default)
        return self.lose(value) if name in self.volatile else self.held(value)


class Expressions:
    def __init__(self, observer: Observer, outer: Mapping[str, Value]) -> None:
        self.observer, self.outer = observer, outer

    def merged(self, values: Iterable[Value]) -> Value:
        """What is known of a value that is any of these."""
        first, *others = values
        if all(is_same(first, other) for other in others):
            return first
        if all(type(value) is tuple and len(value) == len(first) for value in (first, *others)):
            return tuple(map(self.merged, zip(first, *others, strict=True)))
        return self.observer.lose((first, *others))

    def evaluate(self, node: ast.expr | None, variables: Variables) -> Value:
        def value_of(part: ast.expr | None) -> Value:
            return self.evaluate(part, variables)

        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return variables[name] if name in variables else self.observer.held(self.outer.get(name, UNKNOWN))
            case ast.Attribute(owner, name):
                return self.observer.attribute(value_of(owner), name)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                return tuple(map(value_of, items))
            case ast.Slice(start, stop, step):
                bounds = value_of(start), value_of(stop), value_of(step)
                return slice(*bounds)
            case ast.Subscript(owner, index):
                return self.operate(operator.getitem, value_of(owner), value_of(index))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return self.operate(OPERATORS.get(type(kind)), value_of(left), value_of(right))
            case ast.UnaryOp(kind, operand):
                return self.operate(OPERATORS.get(type(kind)), value_of(operand))
            case ast.BoolOp(kind, operands):
                return self._short_circuit(map(value_of, operands), stops_at=isinstance(kind, ast.Or))
            case ast.IfExp(test, body, orelse):
                return self._either(
                    {True: [body], False: [orelse], None: [body, orelse]}[truth(value_of(test))], variables
                )
            case ast.Call():
                return self._call(node, variables)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node, dict(variables))
            case ast.Lambda() | ast.NamedExpr() | ast.Yield() | ast.YieldFrom() | ast.Await():
                raise UnreadableError
        return self.observer.lose([value_of(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)])

    def operate(self, function: Callable[..., Any] | None, *operands: Value) -> Value:
        tensor = next((operand for operand in operands if isinstance(operand, Tracked)), None)
        if tensor and function:
            return self.observer.method(tensor, function.__name__, operands)
        is_lookup = function is operator.getitem and type(operands[0]) is tuple
        if function and is_known(operands[1:] if is_lookup else operands):
            try:
                return self.observer.held(function(*operands))
            except (TypeError, LookupError, ArithmeticError):
                pass
        return self.observer.lose(operands)

    def _short_circuit(self, operands: Iterable[Value], stops_at: bool) -> Value:
        results: list[Value] = []
        for value in operands:
            if truth(value) is stops_at:
                # Whichever of them it is, its truth is the same.
                return value if not results or isinstance(value, bool) else self.observer.lose([*results, value])
            if truth(value) is None:
                results.append(value)
        return self.merged([*results, value])

    def _either(self, branches: list[ast.expr], variables: Variables) -> Value:
        results = []
        for branch in branches:
            try:
                results.append(self.evaluate(branch, variables))
            except DeadEndError:
                continue
        if not results:
            raise DeadEndError
        return self.merged(results)

    def _comprehension(self, node: Any, variables: Variables) -> Value:
        for loop in node.generators:
            self.observer.lose(self.evaluate(loop.iter, variables))
            variables |= {name.id: UNKNOWN for name in ast.walk(loop.target) if isinstance(name, ast.Name)}
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        conditions = [condition for loop in node.generators for condition in loop.ifs]
        return self.observer.lose([self.evaluate(part, variables) for part in (*conditions, *results)])

    def _call(self, node: ast.Call, variables: Variables) -> Value:
        def argument(part: ast.expr) -> Value:
            # Nothing can have changed a list that is written in place.
            return self.evaluate(ast.Tuple(part.elts) if isinstance(part, ast.List) else part, variables)

        args = tuple(map(argument, node.args))
        kwargs = {keyword.arg: argument(keyword.value) for keyword in node.keywords}
        named = {name: value for name, value in kwargs.items() if name}
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value, variables)
            if isinstance(owner, Tracked):
                return self.observer.method(owner, node.func.attr, (owner, *args))
            function = self.observer.attribute(owner, node.func.attr)
        else:
            function = self.evaluate(node.func, variables)
        if any(isinstance(part, ast.Starred) for part in node.args):
            return self.observer.lose((getattr(function, "__self__", function), args, named))
        return self.observer.call(function, args, named, is_open=None in kwargs)
