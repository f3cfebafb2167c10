"""The graph rewrite that `compile_blocks` hands to Inductor."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from dqc.kernels.fusion import operators  # noqa: F401  # It registers them.
from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, STORE, Program, Step
from dqc.kernels.fusion.region import (
    COPIES,
    SIMPLE,
    Region,
    always_equal,
    aten,
    has_one_row,
    is_tanh_plus_one,
    value_of,
)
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

ROUNDINGS = {torch.bfloat16: "round_to_bfloat16", torch.float16: "round_to_float16"}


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


class Translation:
    """A region as a program, which rounds to 16 bits wherever the graph does."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._steps: dict[Step, int] = {}
        self._results: dict[fx.Node, int] = {}
        # The kernel's inputs, each with the loaded node that it is, or is a part of.
        self.inputs: list[tuple[fx.Node, fx.Node]] = []
        # What its side outputs stand for.
        self.stored: list[fx.Node] = []
        last = self._result(region.root)
        self.program = Program(tuple(self._steps)[: last + 1])

    def _result(self, argument: Any) -> int:
        if not isinstance(argument, fx.Node):
            return self._add(Step(CONSTANT, 1, constant=float(argument)))
        if argument not in self._results:
            translate = self._compute if argument in self._region.inside else self._load
            result = translate(argument)
            self._results[argument] = self._store(argument, result) if argument in self._region.stored else result
        return self._results[argument]

    def _load(self, node: fx.Node) -> int:
        first = len(self.inputs)
        self.inputs += [(part, node) for part in self._region.parts_of(node)]
        op = LOAD if self._region.has_all_rows(node) else BROADCAST
        return self._add(Step(op, _width(node), tuple(range(first, len(self.inputs)))))

    def _store(self, node: fx.Node, result: int) -> int:
        self.stored.append(node)
        # The number keeps two nodes of equal value apart.
        return self._add(Step(STORE, _width(node), (result,), len(self.stored)))

    def _compute(self, node: fx.Node) -> int:
        result, dtype = self._in_fp32(node), value_of(node).dtype
        is_exact = node.target is aten.cat.default or (
            node.target in COPIES and value_of(node.all_input_nodes[0]).dtype == dtype
        )
        return result if is_exact or dtype == torch.float32 else self._apply(ROUNDINGS[dtype], result)

    def _in_fp32(self, node: fx.Node) -> int:
        first: Any = node.args[0]
        if node.target in COPIES:
            return self._result(first)
        if is_tanh_plus_one(node) and first in self._region.inside:
            return self._times(self._sigmoid(self._times(self._result(first.args[0]), 2)), 2)
        if node.target in SIMPLE:
            return self._apply(SIMPLE[node.target], *map(self._result, node.args))
        if node.target is aten.cat.default:
            return self._add(Step(CONCAT, _width(node), tuple(map(self._result, first))))
        if node.target is operator.getitem:  # Of `var_mean`.
            values = self._result(first.args[0])
            mean = self._mean(values)
            return mean if node.args[1] == 1 else self._mean(self._square(self._apply("sub", values, mean)))
        unary: dict[Any, Any] = {
            aten.mean.dim: self._mean,
            aten.pow.Tensor_Scalar: self._square,
            aten.exp.default: self._exp,
            aten.sigmoid.default: self._sigmoid,
        }
        return unary[node.target](self._result(first))

    def _exp(self, values: int) -> int:
        return self._apply("exp2", self._times(values, math.log2(math.e)))

    def _sigmoid(self, values: int) -> int:
        """A squared `rsqrt` takes two instructions, where a division takes six."""
        denominator = self._apply("add", self._exp(self._times(values, -1)), self._result(1))
        return self._square(self._apply("rsqrt", denominator))

    def _times(self, values: int, factor: float) -> int:
        """Factors that follow each other become one."""
        steps = list(self._steps)
        if steps[values].op == "mul" and (last := steps[steps[values].operands[1]]).op == CONSTANT:
            values, factor = steps[values].operands[0], factor * last.constant
        return self._apply("mul", values, self._result(factor))

    def _mean(self, values: int) -> int:
        return self._add(Step(MEAN, 1, (values,)))

    def _square(self, values: int) -> int:
        return self._apply("mul", values, values)

    def _apply(self, op: str, *operands: int) -> int:
        steps = list(self._steps)
        return self._add(Step(op, max(steps[operand].width for operand in operands), operands))

    def _add(self, step: Step) -> int:
        return self._steps.setdefault(step, len(self._steps))


def _width(node: fx.Node) -> int:
    return int(value_of(node).shape[-1])
