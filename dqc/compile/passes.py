"""The rewrites that Inductor runs on a block's graph: those that suit any block, and then the caller's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from dqc.io.keys import key_of, source_digest

Rewrite = Callable[[fx.Graph], None]
PURE_NAMESPACES = ("aten", "prims", "dqc")

aten, prims = torch.ops.aten, torch.ops.prims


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


def pack_interleaved_writes(graph: fx.Graph) -> None:
    """Turn `out[..., 0::2] = a; out[..., 1::2] = b` into one write, as RoPE needs in Wan and other video models.

    Inductor stores `a` and `b` in FP32, and joins them in a pass more. It does so for a stack too. But two 16-bit
    neighbours are one 32-bit word, and making that word is a pointwise step, which it fuses into what computes them.
    """
    scatters = graph.find_nodes(op="call_function", target=aten.slice_scatter.default)
    for second in scatters:
        first: Any = second.args[0]
        halves, value = {_parity(first): first, _parity(second): second}, second.meta["val"]
        if halves.keys() != {0, 1} or value.dtype not in (torch.bfloat16, torch.float16):
            continue
        sources = [_written(halves[parity]) for parity in (0, 1)]
        if not all(node.meta["val"].is_contiguous() for node in (second, *sources)):
            continue
        with graph.inserting_before(second):
            even, odd = (_bits(source, value.dtype) for source in sources)
            low, high = _call(aten.bitwise_and.Scalar, even, 0xFFFF), _call(aten.mul.Tensor, odd, 1 << 16)
            second.replace_all_uses_with(_call(aten.view.dtype, _call(aten.add.Tensor, low, high), value.dtype))
    if scatters:
        graph.eliminate_dead_code()


def _parity(node: fx.Node) -> int | None:
    """0 if it writes all the even columns, 1 if all the odd ones."""
    if node.target is not aten.slice_scatter.default or len(node.args) != 6:
        return None
    value, (axis, start, stop, step) = node.meta["val"], node.args[2:]
    width = value.shape[-1]
    if not (isinstance(width, int) and isinstance(stop, int) and isinstance(start, int)):
        return None
    is_half = axis in (-1, value.ndim - 1) and step == 2 and stop >= width and width % 2 == 0
    return start if is_half else None


def _written(scatter: fx.Node) -> fx.Node:
    """Without the copy that casts it, which would keep the earlier write alive."""
    source: Any = scatter.args[1]
    if source.target is aten.copy.default:
        copy, original = source.meta["val"], source.args[1].meta["val"]
        if copy.device == original.device and statically_known_true(sym_eq(copy.shape, original.shape)):
            return source.args[1]
    return source


def _bits(values: fx.Node, dtype: torch.dtype) -> fx.Node:
    """Rounded to `dtype`, and then as 32-bit integers with their sign extended."""
    rounded = _call(prims.convert_element_type.default, values, dtype)
    return _call(prims.convert_element_type.default, _call(aten.view.dtype, rounded, torch.int16), torch.int32)


def _call(target: Any, first: fx.Node, *others: Any) -> fx.Node:
    node = first.graph.call_function(target, (first, *others))
    node.meta["val"] = target(*fx.map_arg(node.args, lambda argument: argument.meta["val"]))
    return node
