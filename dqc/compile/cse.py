"""Compute each value once. Q, K and V each quantize the same input, and Inductor would write all three copies."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

PURE_NAMESPACES = ("aten", "prims", "dqc")


class CommonSubexpressionElimination(CustomGraphPass):
    """It runs on the functional graph, where equal calls on equal arguments give equal results."""

    def __call__(self, graph: fx.Graph) -> None:
        first: dict[str, fx.Node] = {}
        for node in list(graph.nodes):
            if _is_pure(node):
                # Nodes print as their unique names; as text, 1, 1.0 and True also stay apart.
                original = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
                if original is not node:
                    node.replace_all_uses_with(original)
                    graph.erase_node(node)

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))


def _is_pure(node: fx.Node) -> bool:
    op = node.target
    if node.op != "call_function" or not isinstance(op, torch._ops.OpOverload) or op.namespace not in PURE_NAMESPACES:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags or "inductor_" in op.name()
    # Fresh memory must stay separate, and so must two outputs, which the caller may change in place.
    is_storage = "empty" in op.name() or any(user.op == "output" for user in node.users)
    return not (op._schema.is_mutable or is_random or is_storage)
