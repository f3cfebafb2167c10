"""Turn a region of a graph into a program, which rounds to 16 bits wherever the graph does."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from dqc.kernels.fusion.program import BROADCAST, CONCAT, CONSTANT, LOAD, MEAN, STORE, Program, Step
from dqc.kernels.fusion.region import COPIES, SIMPLE, Region, aten, is_tanh_plus_one, value_of

ROUNDINGS = {torch.bfloat16: "round_to_bfloat16", torch.float16: "round_to_float16"}


class Translation:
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
