"""The rewrites that Inductor runs on a block's graph: those that suit any block, and then the caller's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from dqc.compile.interleaving import pack_interleaved_writes
from dqc.io.keys import key_of, source_digest

Rewrite = Callable[[fx.Graph], None]
PURE_NAMESPACES = ("aten", "prims", "dqc")


@dataclass(frozen=True)
class GraphPasses(CustomGraphPass):
    rewrites: tuple[Rewrite, ...]

    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in (pack_interleaved_writes, eliminate_common_subexpressions, *self.rewrites):
            rewrite(graph)

    def uuid(self) -> str:
        """Inductor's cache knows neither what these passes do nor what dqc's operators return."""
        return key_of(source_digest(), [rewrite.__qualname__ for rewrite in self.rewrites])


def eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """Q, K and V each prepare the same input, and Inductor would write all three copies.

    The graph is functional, so equal calls on equal arguments give equal results.
    """
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if _is_pure(node):
            # Nodes print as their unique names; as text, 1, 1.0 and True also stay apart.
            original = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if original is not node:
                node.replace_all_uses_with(original)
                graph.erase_node(node)


def _is_pure(node: fx.Node) -> bool:
    op = node.target
    if node.op != "call_function" or not isinstance(op, torch._ops.OpOverload) or op.namespace not in PURE_NAMESPACES:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags or "inductor_" in op.name()
    # Fresh memory must stay separate, and so must two outputs, which the caller may change in place.
    is_storage = "empty" in op.name() or any(user.op == "output" for user in node.users)
    return not (op._schema.is_mutable or is_random or is_storage)
