"""The graph rewrite that `compile_blocks` hands to Inductor."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from dqc.kernels.fusion import operators  # noqa: F401  # It registers them.
from dqc.kernels.fusion.region import Region, always_equal, aten, has_one_row, value_of
from dqc.kernels.fusion.translation import Translation
from dqc.quant_methods import WHOLE, Scheme
from dqc.quant_methods.rotation import group_for

# By name, since they exist only once Triton has been imported. Each quantizer has the kind of its result.
QUANTIZERS = {
    "dqc.triton_quantize.default": "codes",
    "dqc.triton_quantize_swizzled.default": "swizzled",
    "dqc.triton_fake_quantize.default": "values",
}
ROTATE = "dqc.triton_rotate.default"
SCHEME_ARGUMENTS = ("scale", "block_columns", "block_rows", "outer_block", "tensor_scale")


def fuse_quantizers(graph: fx.Graph) -> None:
    """Replace each one-pass quantizer or rotation, and what computes its input, with one generated kernel."""
    consumers = [node for node in graph.nodes if str(node.target) in (*QUANTIZERS, ROTATE)]
    if consumers:
        graph.eliminate_dead_code()  # A node that nothing needs would still count as a reader of its inputs.
    for node in consumers:
        arguments = {argument.name: argument.default_value for argument in node.target._schema.arguments}
        arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
        if str(node.target) == ROTATE or _takes_rows_alone(arguments):
            for may_store in (True, False):
                if _fuse(node, arguments, Region(arguments["x"], node, may_store)):
                    break


def will_fuse(scheme: Scheme) -> bool:
    """Whether the graph being traced should hold the quantizer's operator, for `fuse_quantizers` to find."""
    if type(scheme) is not Scheme:  # With a static scale and no blocks it is pointwise, which Inductor fuses well.
        return scheme.block_columns != WHOLE and _is_installed()
    return _scales_follow_rows(scheme.block_rows, scheme.outer_block) and _is_installed()


@torch.compiler.assume_constant_result
def _is_installed() -> bool:
    from torch._inductor import config

    return fuse_quantizers in getattr(config.post_grad_custom_pre_pass, "rewrites", ())


def _takes_rows_alone(arguments: dict[str, Any]) -> bool:
    """Whether a kernel that holds one whole row can work out that row's scales."""
    from dqc.kernels.gpu.quantize import covers

    outer_block = arguments["outer_block"] and tuple(arguments["outer_block"])
    blocks = arguments["block_rows"], arguments["block_columns"], outer_block
    if not covers(Scheme(arguments["element"], arguments["scale"], *blocks), int(value_of(arguments["x"]).shape[1])):
        return False
    return arguments["tensor_scale"] is not None or _scales_follow_rows(arguments["block_rows"], outer_block)


def _scales_follow_rows(block_rows: int, outer_block: tuple[int, int] | None) -> bool:
    return block_rows == 1 and outer_block in (None, (1, WHOLE))


def _fuse(consumer: fx.Node, arguments: dict[str, Any], region: Region) -> bool:
    from dqc.kernels.fusion.kernel import piece_width

    graph = consumer.graph
    if not region.saves_traffic() or (samples := _as_argument(region.samples, graph)) is None:
        return False
    translation = Translation(region)
    program = translation.program
    shapes = [[_as_size(size, graph) for size in value_of(node).shape] for node in translation.stored]
    if (width := piece_width(program)) is None or any(shape.count(-1) > 1 for shape in shapes):
        return False
    group = group_for(arguments["rotation"], program.width)
    unit = math.lcm(group or 1, arguments.get("block_columns") or 1)
    if any(piece.start % unit for piece in program.pieces(width)):
        return False
    with graph.inserting_before(consumer):
        inputs = [_as_3d(part, 1 if has_one_row(whole) else samples) for part, whole in translation.inputs]
        fused = _call_fused(consumer, arguments, (inputs, program.to_json(), group))
    _take_over(consumer, fused, dict(zip(translation.stored, shapes, strict=True)))
    graph.eliminate_dead_code()
    return True


def _call_fused(consumer: fx.Node, arguments: dict[str, Any], first: tuple[Any, ...]) -> fx.Node:
    graph, dtype = consumer.graph, value_of(arguments["x"]).dtype
    if str(consumer.target) == ROTATE:
        return graph.call_function(torch.ops.dqc.fused_rotate.default, (*first, dtype))
    ending = arguments["element"], dtype, QUANTIZERS[str(consumer.target)], *map(arguments.get, SCHEME_ARGUMENTS)
    return graph.call_function(torch.ops.dqc.fused_quantize.default, (*first, *ending))


def _take_over(consumer: fx.Node, fused: fx.Node, stored: dict[fx.Node, list[Any]]) -> None:
    """Whatever read the consumer, or a node that is now a side output, reads the fused operator instead."""
    graph, old = consumer.graph, consumer.meta["val"]
    results = [old] if isinstance(old, Tensor) else list(old)
    sides = [value_of(node).new_empty(results[0].shape[0], value_of(node).shape[-1]) for node in stored]
    fused.meta["val"] = results + sides
    with graph.inserting_before(consumer):
        consumer.replace_all_uses_with(_item(fused, 0) if isinstance(old, Tensor) else fused)
        for number, (node, shape) in enumerate(stored.items(), start=len(results)):
            side = graph.call_function(aten.reshape.default, (_item(fused, number), shape))
            side.meta["val"] = sides[number - len(results)].view(value_of(node).shape)
            node.replace_all_uses_with(side)
    # A reader that came before the kernel must now follow it.
    moved = {node for node in graph.nodes if fused <= node < consumer}
    for node in [node for node in graph.nodes if node < fused]:
        if not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            consumer.prepend(node)
    graph.erase_node(consumer)


def _item(fused: fx.Node, number: int) -> fx.Node:
    item = fused.graph.call_function(operator.getitem, (fused, number))
    item.meta["val"] = fused.meta["val"][number]
    return item


def _as_size(size: Any, graph: fx.Graph) -> fx.Node | int:
    """For `reshape`, which works out one size that the graph's inputs do not hold."""
    argument = _as_argument(size, graph)
    return -1 if argument is None else argument


def _as_argument(size: Any, graph: fx.Graph) -> fx.Node | int | None:
    """A fixed size itself, or the graph's input that holds a dynamic one."""
    if isinstance(size, int):
        return size
    sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.SymInt)]
    return next((node for node in sizes if always_equal(node.meta["val"], size)), None)


def _as_3d(node: fx.Node, samples: fx.Node | int) -> fx.Node:
    """[samples, tokens, columns]"""
    value, columns = value_of(node), int(value_of(node).shape[-1])
    reshaped = node.graph.call_function(aten.reshape.default, (node, [samples, -1, columns]))
    reshaped.meta["val"] = value.reshape(samples if isinstance(samples, int) else samples.meta["val"], -1, columns)
    return reshaped
