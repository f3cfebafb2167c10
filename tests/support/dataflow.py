"""Which linear layers see only the timestep, read from the source of a block's `forward` and of all that it calls."""

import ast
import inspect
import re
import textwrap
from collections import defaultdict
from functools import cache

from torch import nn

# How diffusers' blocks name the arguments that carry the timestep, and what is pooled into it.
TIME_ARGUMENT = re.compile(r"t|vec|c|(conditioning_)?emb|.*(temb|time_?(step|emb)|adaln_|class_labels|added_cond).*")
TIME, TOKENS = "time", "tokens"


def inputs_of_linears(block):
    """Layer -> the kinds of input, TIME and TOKENS, that reach it."""
    seen = defaultdict(set)
    names = _parameters(block)
    _call(block, {name: {TIME if TIME_ARGUMENT.fullmatch(name) else TOKENS} for name in names}, seen)
    return seen


@cache
def _forward_of(kind):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(kind.forward)))).body[0]


def _parameters(module):
    arguments = _forward_of(type(module)).args
    return [argument.arg for argument in (*arguments.args[1:], *arguments.kwonlyargs)]


def _call(module, kinds, seen):
    everything = set().union(*kinds.values())
    if isinstance(module, nn.Linear):
        seen[module] |= everything
    elif isinstance(module, nn.Sequential):
        for part in module:
            _call(part, dict.fromkeys(_parameters(part)[:1], everything), seen)
    elif any(isinstance(inner, nn.Linear) for inner in module.modules()):
        _Forward(module, kinds, seen).visit(_forward_of(type(module)))


class _Forward(ast.NodeVisitor):
    """It takes every branch, so a variable has the kinds of all that was ever assigned to it."""

    def __init__(self, module, kinds, seen):
        self.module, self.kinds, self.seen = module, dict(kinds), seen

    def kinds_of(self, node):
        if isinstance(node, ast.Name):
            return self.kinds.get(node.id, set())
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "dtype", "device", "ndim", "size"):
            return set()
        return set().union(*map(self.kinds_of, ast.iter_child_nodes(node)))

    def visit_Assign(self, node):
        self.visit(node.value)
        for name in (part for target in node.targets for part in ast.walk(target) if isinstance(part, ast.Name)):
            self.kinds[name.id] = self.kinds_of(name) | self.kinds_of(node.value)

    def visit_Call(self, node):
        self.generic_visit(node)
        path = re.fullmatch(r"self\.([\w.]+)", re.sub(r"\[(\d+)\]", r".\1", ast.unparse(node.func)))
        if called := path and dict(self.module.named_modules()).get(path[1]):
            given = dict(zip(_parameters(called), node.args, strict=False)) | {k.arg: k.value for k in node.keywords}
            _call(called, {name: self.kinds_of(value) for name, value in given.items()}, self.seen)
