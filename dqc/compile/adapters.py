"""Hide LoRA adapters' names from the compiler, so that adapters of one shape share a graph.

peft looks an adapter up by name, and Dynamo makes each name that it sees a condition of the graph. A server that loads
adapters under ever new names would gain a graph for each. So a block with adapters runs as a shallow copy that holds
only the active ones, numbered. The weights and the other layers are the block's own.
"""

from __future__ import annotations

from typing import Any

from torch import nn


class AdapterWatch:
    """Tells cheaply whether a block has adapters now. They can be loaded at any time, and replace its layers."""

    def __init__(self, block: nn.Module) -> None:
        self._places = [
            (parent._modules, name)
            for parent in block.modules()
            for name, child in parent.named_children()
            if _is_lora(child) or child._parameters
        ]

    def sees_any(self) -> bool:
        return any(_is_lora(siblings.get(name)) for siblings, name in self._places)


class NamelessCopy:
    """A context that yields the copy. Attributes that the call sets on copied modules then reach the originals."""

    def __init__(self, block: nn.Module) -> None:
        self._copies: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []
        self._block = self._nameless(block)

    def __enter__(self) -> nn.Module:
        return self._block

    def __exit__(self, *error: object) -> None:
        for original, copy, before in self._copies:
            vars(original).update({key: now for key, now in vars(copy).items() if before.get(key, self) is not now})

    def _nameless(self, module: Any) -> Any:
        if module is None or not module._modules:
            return module
        if _is_lora(module):
            return _numbered(module)
        children = {name: self._nameless(child) for name, child in module._modules.items()}
        if children == module._modules:
            return module
        copy = _copy(module, _modules=children)
        self._copies.append((module, copy, dict(vars(copy))))
        return copy


def _is_lora(module: nn.Module | None) -> bool:
    return module is not None and "lora_A" in module._modules


def _numbered(layer: Any) -> nn.Module:
    """peft's layer, with each of its tables by adapter renamed."""
    loaded = layer._modules["lora_A"]._modules.keys()
    # Hooks may pass adapters' names, as for a mixed batch, and a merged layer may have to unmerge itself.
    if not loaded or "_active_adapter" not in vars(layer) or layer._forward_pre_hooks or layer.merged:
        return layer
    active = [name for name in layer.active_adapters if name in loaded]
    numbers = {name: str(number) for number, name in enumerate(active)}

    def renamed(table: Any) -> Any:
        if isinstance(table, nn.ModuleDict):
            return _copy(table, _modules=renamed(table._modules)) if table._modules else table
        is_by_adapter = type(table) is dict and table.keys() <= loaded
        return {numbers[name]: table[name] for name in active if name in table} if is_by_adapter else table

    tables = {key: renamed(value) for key, value in vars(layer).items() if type(value) is dict and key[0] != "_"}
    children = {key: renamed(child) for key, child in layer._modules.items()}
    return _copy(layer, **tables, _modules=children, _active_adapter=list(numbers.values()))


def _copy(module: nn.Module, **changes: Any) -> nn.Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **changes)
    return copy
