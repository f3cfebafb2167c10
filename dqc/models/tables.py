"""The tables that a model's constructor computes, such as position embeddings. One number in a config sizes each."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# What a constructor may compute before its tables have been held against the files.
UNCHECKED_BYTES = 32 << 20


class DeferredTables(TorchDispatchMode):
    """Once `UNCHECKED_BYTES` are used up, results stay on `meta`, where they have a size and take no memory."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes_left = UNCHECKED_BYTES
        # In bytes. 0 if every result was computed.
        self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_meta = bool(tensors) and all(tensor.is_meta for tensor in tensors)
        # Parameters begin as pages that nothing touches, move to `meta`, and are initialized there.
        is_parameter = func is torch.ops.aten.empty.memory_format or str(kwargs.get("device")) == "meta"
        if is_parameter or func.is_view or (is_on_meta and (func._schema.is_mutable or not self.largest)):
            return func(*args, **kwargs)
        try:
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError:  # Its result depends on the values.
            return func(*args, **kwargs)
        size = sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        if size <= self._bytes_left and not any(tensor.is_meta for tensor in tensors):
            self._bytes_left -= size
            return func(*args, **kwargs)
        self.largest = max(self.largest, size)
        return result
