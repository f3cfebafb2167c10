"""What `.weight` is on a quantized layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dqc.errors import DqcError


def refuse_write() -> NoReturn:
    raise DqcError(
        "The weight of a quantized layer is read-only: a change would be lost, or rounded away. Merge a permanent "
        "LoRA before quantizing, with dqc.load(..., lora=FILE) or --lora, or keep "
        "it as an adapter (load_lora_weights without fuse_lora)."
    )


class WeightView(Tensor):
    """A tensor with no storage. Its metadata is free, reading it dequantizes, and writing to it raises.

    With a plain dequantized tensor in its place, `fuse_lora` would report success and drop the LoRA.
    """

    _read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, read: Callable[[], Tensor]) -> WeightView:
        view = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        view._read = read
        return view

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write()

    def tolist(self) -> list[Any]:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self._read()!r})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = {**{formal.name: value for formal, value in zip(func._schema.arguments, args, strict=False)}, **kwargs}
        written = [given.get(formal.name) for formal in func._schema.arguments if formal.is_write]
        if any(isinstance(value, cls) for value in tree_leaves(written)):
            refuse_write()
        if func is torch.ops.aten.cat.default:  # The fused layer would be dense, and nobody would be told.
            raise DqcError("Quantized weights cannot be joined. Call fuse_qkv_projections() before quantizing.")

        def run(unwrap: Callable[[WeightView], Tensor]) -> Any:
            positional, named = tree_map_only(cls, unwrap, (args, kwargs))
            return func(*positional, **named)

        # `to` and its kin count as views in inference mode, though they may copy.
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if not func.is_view:
            return run(lambda view: view._read())
        # A slice or a transpose stays read-only, or `weight[0].zero_()` would change a temporary.
        shapes = run(lambda view: torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device="meta"))
        if isinstance(shapes, Tensor):
            return cls(shapes, args[0].device, lambda: run(lambda view: view._read()))

        def part(index: int) -> WeightView:
            return cls(shapes[index], args[0].device, lambda: run(lambda view: view._read())[index])

        return [part(index) for index in range(len(shapes))]
