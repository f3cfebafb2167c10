"""Which of the nodes before a quantizer it should compute itself."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

aten, prims = torch.ops.aten, torch.ops.prims

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Each of these is one step of a program.
SIMPLE = {
    aten.add.Tensor: "add",
    aten.add.Scalar: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.mul.Scalar: "mul",
    aten.div.Tensor: "div",
    aten.neg.default: "neg",
    aten.erf.default: "erf",
    aten.rsqrt.default: "rsqrt",
    aten.clamp_min.default: "maximum",
    aten.clamp_max.default: "minimum",
}
# These change no value, but for a cast's rounding.
COPIES = (aten.reshape.default, aten.view.default, aten.clone.default, prims.convert_element_type.default)


class Region:
    """The nodes that end in `root` and work row by row. `inside` are computed by the kernel, which loads the rest.

    Rows are numbered by sample and token. A node has all the rows, one for each sample, or just one.
    With `may_store`, the kernel also computes what others read too, such as a residual sum, and writes it out for them.
    """

    def __init__(self, root: fx.Node, consumer: fx.Node, may_store: bool) -> None:
        self.root, self.rows = root, _rows(root)
        self.samples, self.tokens = 1, self.rows
        self.inside: set[fx.Node] = set()
        self.loaded: list[fx.Node] = []
        self.stored: set[fx.Node] = set()
        # Nodes that something else needs too, so that Inductor computes them whatever is fused.
        self._shared: set[fx.Node] = set()
        # What must exist before the kernel runs, and so cannot be one of its outputs.
        earlier: set[fx.Node] = set()
        has_samples = False
        for node in reversed(root.graph.nodes):
            if not earlier.isdisjoint(node.users):
                earlier.add(node)
            users = [user for user in node.users if user.target is not aten.sym_size.int]
            if (node is not root and self.inside.isdisjoint(users)) or not isinstance(value_of(node), Tensor):
                continue
            if not has_samples and value_of(node).ndim > 2 and self.has_all_rows(node):
                *samples, self.tokens, _ = value_of(node).shape
                self.samples, has_samples = math.prod(samples), True
            if any(user in self._shared or not (user in self.inside or user is consumer) for user in users):
                self._shared.add(node)
            if self._can_compute(node) and (node not in self._shared or _is_free(node)):
                self.inside.add(node)
            elif may_store and node not in earlier and self._can_store(node):
                self._shared.remove(node)
                self.inside.add(node)
                self.stored.add(node)
            else:
                self.loaded.append(node)
                earlier.add(node)

    def parts_of(self, loaded: fx.Node) -> list[fx.Node]:
        """The tensors to load for a node: itself, or those that it joins along their tokens, as FLUX's blocks do."""
        is_join = loaded.target is aten.cat.default and _dimension(loaded) == -2 and _has_one_dtype(loaded)
        if is_join and self.has_all_rows(loaded) and always_equal(value_of(loaded).shape[-2], self.tokens):
            return list(loaded.args[0])  # type: ignore[arg-type]
        return [loaded]

    def saves_traffic(self) -> bool:
        is_trivial = all(map(_is_free, self.inside)) and all(len(self.parts_of(node)) == 1 for node in self.loaded)
        is_strided = any(
            not always_equal(value_of(part).stride(-1), 1) for node in self.loaded for part in self.parts_of(node)
        )
        if is_trivial or is_strided or not _is_wide(self.root):
            return False
        # A side output spares one read, which anything added would outweigh.
        return self.added_row_bytes() < (1 if self.stored else _row_bytes(self.root))

    def added_row_bytes(self) -> int:
        """A tensor that Inductor would have computed on the fly must now be written, and read back."""

        def is_added(loaded: fx.Node) -> bool:
            if not self.has_all_rows(loaded) or all(map(_is_stored, self.parts_of(loaded))):
                return False
            # Inductor stores a shared value, but may keep a wider intermediate in registers.
            return loaded not in self._shared or value_of(loaded).element_size() > value_of(self.root).element_size()

        return sum(_row_bytes(node) for node in self.loaded if is_added(node))

    def has_all_rows(self, node: fx.Node) -> bool:
        return always_equal(_rows(node), self.rows)

    def _can_store(self, node: fx.Node) -> bool:
        """The kernel writes contiguous rows, in the dtype of the quantizer's input."""
        if not (self._can_compute(node) and _is_wide(node) and self.has_all_rows(node)):
            return False
        value = value_of(node)
        is_contiguous = all(
            always_equal(size, 1) or always_equal(value.stride(axis), math.prod(value.shape[axis + 1 :]))
            for axis, size in enumerate(value.shape)
        )
        return is_contiguous and value.dtype == value_of(self.root).dtype and node.target is not aten.tanh.default

    def _can_compute(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return _is_norm_statistic(node.all_input_nodes[0])
        if _is_norm_statistic(node):
            return True
        if node.op != "call_function" or not _is_float(node):
            return False
        if node.target in COPIES:
            source = node.all_input_nodes[0]
            return _is_float(source) and always_equal(value_of(source).shape[-1], value_of(node).shape[-1])
        if node.target in (aten.cat.default, aten.mean.dim) and not all(map(_is_wide, node.all_input_nodes)):
            return False
        if not all(_is_float(other) and self._lines_up(other, node) for other in node.all_input_nodes):
            return False
        match node.target:
            case aten.cat.default:
                return _dimension(node) == -1 and _has_one_dtype(node)
            case aten.mean.dim:
                return _reduces_each_row(node, node.args[2:] == (True,))
            case aten.exp.default | aten.sigmoid.default:
                return True
            case aten.pow.Tensor_Scalar:
                return bool(node.args[1] == 2)
            case aten.tanh.default:
                return all(map(is_tanh_plus_one, node.users))
        if node.target not in SIMPLE or node.kwargs:
            return False
        return all(isinstance(argument, fx.Node) or math.isfinite(argument) for argument in node.args)  # type: ignore[arg-type]

    def _lines_up(self, operand: fx.Node, node: fx.Node) -> bool:
        """Whether broadcasting gives each of the node's rows the operand's row of the same sample and token."""
        if value_of(operand).device != value_of(node).device:
            return False
        if always_equal(_rows(operand), _rows(node)) or has_one_row(operand):
            return True
        is_by_sample = always_equal(value_of(operand).shape[-2], 1) and always_equal(_rows(operand), self.samples)
        return is_by_sample and self.has_all_rows(node) and always_equal(value_of(node).shape[-2], self.tokens)


def value_of(node: fx.Node) -> Tensor:
    """The fake tensor that stands for the node's result. Both of `var_mean`'s have one shape."""
    value = node.meta["val"]
    return value[0] if node.target is aten.var_mean.correction else value


def is_tanh_plus_one(node: fx.Node) -> bool:
    """As in GELU. It is twice a sigmoid, and so needs no tanh, which is slow where it must be precise."""
    if node.target is not aten.add.Tensor or node.args[1] != 1 or node.kwargs:
        return False
    tanh = node.all_input_nodes[0]
    return tanh.target is aten.tanh.default and value_of(tanh).dtype == torch.float32


def has_one_row(node: fx.Node) -> bool:
    return always_equal(_rows(node), 1)


def _rows(node: fx.Node) -> Any:
    return math.prod(value_of(node).shape[:-1])


def _row_bytes(node: fx.Node) -> int:
    return int(value_of(node).shape[-1]) * value_of(node).element_size()


def always_equal(first: Any, second: Any) -> bool:
    """For every size that the graph may meet. Asking adds no guard."""
    return statically_known_true(first == second)


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.dtype in FLOATS and value.ndim > 0 and is_concrete_int(value.shape[-1])


def _is_wide(node: fx.Node) -> bool:
    """A row of one column is held as a scalar, which cannot be reduced or joined."""
    return _is_float(node) and int(value_of(node).shape[-1]) > 1


def _has_one_dtype(cat: fx.Node) -> bool:
    return all(_is_float(part) and value_of(part).dtype == value_of(cat).dtype for part in cat.all_input_nodes)


def _dimension(cat: fx.Node) -> int:
    """Counted from the end."""
    dimension: Any = cat.args[1] if len(cat.args) > 1 else cat.kwargs.get("dim", 0)
    return dimension % value_of(cat).ndim - value_of(cat).ndim


def _reduces_each_row(node: fx.Node, keeps_dimension: bool) -> bool:
    dimensions: Any = node.args[1] if len(node.args) > 1 else None
    return keeps_dimension and list(dimensions or ()) in ([-1], [value_of(node).ndim - 1])


def _is_norm_statistic(node: fx.Node) -> bool:
    """Whether it is each row's mean and biased variance, as a layer norm takes them."""
    if node.target is not aten.var_mean.correction or node.kwargs.get("correction") != 0:
        return False
    source = node.all_input_nodes[0]
    is_fp32 = _is_wide(source) and value_of(source).dtype == torch.float32
    return is_fp32 and _reduces_each_row(node, node.kwargs.get("keepdim") is True)


def _is_free(node: fx.Node) -> bool:
    """Whether repeating it for the quantizer reads nothing more, even if others need it too."""
    if node.target is prims.convert_element_type.default:
        return value_of(node).dtype == torch.float32
    return node.target in (*COPIES, aten.var_mean.correction)


def _is_stored(node: fx.Node) -> bool:
    """Whether it lies in memory whatever is fused: an input or a matmul's result, or a view of one."""
    if node.target is operator.getitem or getattr(node.target, "is_view", False):
        return _is_stored(node.all_input_nodes[0])
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return not is_pointwise and node.target not in (*COPIES, aten.cat.default)
