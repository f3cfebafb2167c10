"""The graph rewrite that `compile_blocks` hands to Inductor."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from dqc.kernels.fusion import operators  # noqa: F401  # It registers them.
from dqc.kernels.fusion.region import Region, always_equal, aten, has_one_row, value_of
from dqc.kernels.fusion.translation import Translation
from dqc.quant_methods import WHOLE, Scheme
from dqc.quant_methods.rotation import group_for

# By name, since they exist only once Triton has been imported.
QUANTIZE, ROTATE = "dqc.triton_quantize.default", "dqc.triton_rotate.default"


def fuse_quantizers(graph: fx.Graph) -> None:
    """Replace each one-pass quantizer or rotation, and what computes its input, with one generated kernel."""
    consumers = [node for node in graph.nodes if str(node.target) in (QUANTIZE, ROTATE)]
    if consumers:
        graph.eliminate_dead_code()  # A node that nothing needs would still count as a reader of its inputs.
    for node in consumers:
        arguments = {own.name: own.default_value for own in node.target._schema.arguments}
        arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
        if str(node.target) == ROTATE:
            _fuse(node, arguments, torch.ops.dqc.fused_rotate.default, value_of(node).dtype)
        elif _has_row_scales(arguments):
            _fuse(node, arguments, torch.ops.dqc.fused_quantize.default, arguments["element"])


def will_fuse(scheme: Scheme) -> bool:
    """Whether the graph being traced should hold the quantizer's operator, for `fuse_quantizers` to find."""
    return type(scheme) is Scheme and (scheme.block_rows, scheme.block_columns) == (1, WHOLE) and _is_installed()


@torch.compiler.assume_constant_result
def _is_installed() -> bool:
    from torch._inductor import config

    return fuse_quantizers in getattr(config.post_grad_custom_pre_pass, "rewrites", ())


def _has_row_scales(arguments: dict[str, Any]) -> bool:
    is_rowwise = (arguments["block_rows"], arguments["block_columns"]) == (1, WHOLE)
    return is_rowwise and arguments["tensor_scale"] is None and arguments["element"] in ("int8", "e4m3")


def _fuse(consumer: fx.Node, arguments: dict[str, Any], fused: Any, result_format: str | torch.dtype) -> None:
    from dqc.kernels.fusion.kernel import piece_width

    graph, region = consumer.graph, Region(arguments["x"], consumer)
    if not region.saves_traffic() or (samples := _as_argument(region.samples, graph)) is None:
        return
    translation = Translation(region)
    program = translation.program
    group, width = group_for(arguments["rotation"], program.width), piece_width(program)
    if width is None or any(piece.length % max(group, 1) for piece in program.pieces(width)):
        return
    with graph.inserting_before(consumer):
        inputs = [_as_3d(part, 1 if has_one_row(whole) else samples) for part, whole in translation.inputs]
    consumer.target, consumer.args, consumer.kwargs = fused, (inputs, program.to_json(), group, result_format), {}
    consumer.meta.pop("eager_input_vals", None)  # Inductor would hold the new arguments to the old ones' strides.
    graph.eliminate_dead_code()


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
