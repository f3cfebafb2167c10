"""Read a function along all of its paths at once. Where they join, a variable keeps only what all of them agree on."""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import CodeType
from typing import Any

from dqc.rewrites.fold.expressions import OPERATORS, SEQUENCES, DeadEndError, Expressions, Observer, UnreadableError
from dqc.rewrites.fold.values import UNKNOWN, Tracked, Value, Variables, is_same, truth

# A loop of unknown length is read until its variables settle, which takes two or three rounds.
MOST_ROUNDS = 8
LONGEST_LOOP = 1000


def interpret(
    observer: Observer, function: Callable[..., Any], args: Sequence[Value], kwargs: Variables, is_open: bool
) -> Value:
    """What the call returns. With `is_open`, any parameter that is not given may be."""
    function = inspect.unwrap(function)
    signature = inspect.signature(function)
    try:
        given = (signature.bind_partial if is_open else signature.bind)(*args, **kwargs).arguments
    except TypeError:
        raise DeadEndError from None
    variables: Variables = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            variables[name] = observer.lose(given.get(name))
        else:
            variables[name] = given.get(name, UNKNOWN if is_open else parameter.default)
    frame = _Frame(observer, ChainMap(function.__globals__, vars(builtins)))
    if frame.run(definition(function.__code__).body, variables) is not None:
        frame.returned.append(None)
    if not frame.returned:
        raise DeadEndError
    return frame.merged(frame.returned)


@cache
def definition(code: CodeType) -> ast.FunctionDef:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError) as error:
        raise UnreadableError from error
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name or set(code.co_freevars) - {"__class__"}:
        raise UnreadableError
    return node


class _Frame(Expressions):
    """One call. Statements change the variables that they are given, and return them, or None if no path goes on."""

    def __init__(self, observer: Observer, outer: ChainMap[str, Value]) -> None:
        super().__init__(observer, outer)
        self.returned: list[Value] = []
        # The variables at each `break` and `continue` of the innermost loop.
        self._broken: list[Variables] = []
        self._continued: list[Variables] = []

    def run(self, body: Iterable[ast.stmt], variables: Variables | None) -> Variables | None:
        try:
            for statement in body:
                if variables is not None:
                    variables = self._statement(statement, variables)
        except DeadEndError:
            return None
        return variables

    def _statement(self, node: ast.stmt, variables: Variables) -> Variables | None:
        match node:
            case ast.Assign(targets, value):
                result = self.evaluate(value, variables)
                for target in targets:
                    self._assign(target, result, variables)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.evaluate(value, variables), variables)
            case ast.AugAssign(target, kind, value):
                before = self.evaluate(target, variables)
                self.observer.overwrite(before)
                after = self.operate(OPERATORS.get(type(kind)), before, self.evaluate(value, variables))
                self._assign(target, after, variables)
            case ast.Expr(value) | ast.Assert(value):
                self.evaluate(value, variables)
            case ast.If(test, body, orelse):
                branches = {True: [body], False: [orelse], None: [body, orelse]}[truth(self.evaluate(test, variables))]
                return self._joined(self.run(branch, dict(variables)) for branch in branches)
            case ast.For(orelse=[]):
                return self._loop(node, variables)
            case ast.With(items, body) if not any(item.optional_vars for item in items):
                self.observer.lose([self.evaluate(item.context_expr, variables) for item in items])
                return self.run(body, variables)
            case ast.Return(result):
                self.returned.append(self.evaluate(result, variables))
                return None
            case ast.Break() | ast.Continue():
                (self._broken if isinstance(node, ast.Break) else self._continued).append(variables)
                return None
            case ast.Raise():
                return None
            case ast.Import(names) | ast.ImportFrom(names=names):
                variables |= {alias.asname or alias.name: UNKNOWN for alias in names}
            case ast.Pass() | ast.Delete() | ast.AnnAssign():
                pass
            case _:
                raise UnreadableError
        return variables

    def _assign(self, target: ast.expr, value: Value, variables: Variables) -> None:
        match target:
            case ast.Name(name):
                variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                is_plain = not any(isinstance(part, ast.Starred) for part in parts)
                if not (is_plain and isinstance(value, tuple) and len(value) == len(parts)):
                    value = [self._any_item(value)] * len(parts)
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item, variables)
            case ast.Starred(part):
                self._assign(part, self.observer.lose(value), variables)
            case ast.Subscript(owner):
                self.observer.overwrite(self.evaluate(owner, variables))
                self.observer.lose(value)
            case ast.Attribute(owner, name):
                self.observer.overwrite(self.evaluate(owner, variables))
                self.observer.lose(value)
                self.observer.volatile.add(name)

    def _any_item(self, items: Value) -> Value:
        if isinstance(items, Tracked):
            return self.observer.method(items, "getitem", (items, 0))
        return self.observer.lose(items)

    def _loop(self, node: ast.For, variables: Variables) -> Variables | None:
        outer, self._broken = (self._broken, self._continued), []

        def one_round(item: Value, before: Variables) -> Variables | None:
            self._continued, inside = [], dict(before)
            self._assign(node.target, item, inside)
            after = self.run(node.body, inside)
            return self._joined([after, *self._continued])

        items = self.evaluate(node.iter, variables)
        state: Variables | None = variables
        if isinstance(items, SEQUENCES) and len(items) <= LONGEST_LOOP:
            for item in items:
                state = state and one_round(item, state)
        else:
            state = self._settled(lambda before: one_round(self._any_item(items), before), variables)
        state = self._joined([state, *self._broken])
        self._broken, self._continued = outer
        return state

    def _settled(self, one_round: Callable[[Variables], Variables | None], before: Variables) -> Variables:
        for _ in range(MOST_ROUNDS):
            after = self._joined([before, one_round(before)]) or before
            if all(name in before and is_same(before[name], value) for name, value in after.items()):
                return after
            before = after
        raise UnreadableError

    def _joined(self, paths: Iterable[Variables | None]) -> Variables | None:
        alive = [variables for variables in paths if variables is not None]
        if len(alive) < 2:
            return alive[0] if alive else None
        names = {name for variables in alive for name in variables}
        return {name: self.merged(variables[name] for variables in alive if name in variables) for name in names}
