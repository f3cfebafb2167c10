"""Keep some of an offloaded denoiser's blocks on the card, and fetch each of the others while the one before it runs.

diffusers' group offloading says when a group of weights must come and go, and this decides how. diffusers' own
`use_stream` keeps no block, pins every weight, and fixes the order on the first call, which calibration cuts short.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.generation.copy_lane import CopyLane, Transfer, staged_bytes

if TYPE_CHECKING:
    from diffusers.hooks.group_offloading import ModuleGroup

Key = TypeVar("Key")
GROUP_ATTRIBUTES = ("modules", "parameters", "buffers", "onload_", "offload_")


def streamed_among(sizes: Mapping[Key, int], kept_bytes: int) -> list[Key]:
    """The blocks that do not stay. Those that do are spread evenly, so that copies run behind them too."""
    total, kept = sum(sizes.values()), set()
    passed = used = 0
    for key, size in sizes.items():
        passed += size
        if (used + size) * total <= kept_bytes * passed:
            kept.add(key)
            used += size
    for key, size in sizes.items():
        if key not in kept and used + size <= kept_bytes:
            kept.add(key)
            used += size
    return [key for key in sizes if key not in kept]


class Streamer:
    """What is kept comes to the card with the denoiser's first call, and stays until `clear_the_card`."""

    def __init__(self, model: nn.Module, blocks: Collection[nn.Module], device: torch.device, kept_bytes: int) -> None:
        """`model` is under group offloading. With no `blocks`, that is by layer, and each layer counts as one."""
        self._model, self._blocks, self._device, self._kept_bytes = model, list(blocks), device, kept_bytes
        self._lane: CopyLane | None = None
        self._ahead: tuple[ModuleGroup, Transfer] | None = None
        # Each streamed group that is on the card -> its tensors' data on the host.
        self._running: dict[ModuleGroup, list[tuple[Tensor, Tensor]]] = {}
        self._previous: ModuleGroup | None = None
        self._is_on_card = self._is_in_call = False
        self._take_over()
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._settle, always_call=True)

    def make_way_for(self, other: nn.Module) -> None:
        for module in (other, *other.children()):  # An autoencoder is run by its parts.
            module.register_forward_pre_hook(self.clear_the_card)

    @torch.compiler.disable
    def clear_the_card(self, *unused: object) -> None:
        if self._is_on_card:
            self._settle()
            for group in self._kept:
                _copy_home(group)
            self._lane, self._is_on_card = None, False

    def _take_over(self) -> None:
        self._groups = {module: group for module in self._model.modules() if (group := _group_of(module))}
        if not self._groups:
            raise DqcError("dqc does not know this diffusers' group offloading. Upgrade dqc, or offload by model.")
        blocks = self._blocks or [module for module in self._groups if module is not self._model]
        groups = [self._groups[block] for block in blocks if block in self._groups]
        sizes = {group: staged_bytes(_tensors(group)) for group in groups}
        streamed = streamed_among(sizes, self._kept_bytes)
        self._kept = set(self._groups.values()).difference(streamed)
        for group in self._kept:
            vars(group)["offload_"] = _stay
        # diffusers goes on moving the others: it knows other libraries' tensors, and other devices.
        fetched = [group for group in streamed if self._device.type == "cuda" and _is_plain(group)]
        for group in fetched:
            vars(group).update(onload_=partial(self._arrive, group), offload_=partial(self._leave, group))
        self._buffer_bytes = max((sizes[group] for group in fetched), default=0)
        # A guess, which each call corrects.
        self._following = dict(pairwise(fetched))

    @torch.compiler.disable
    def _begin(self, *unused: object) -> None:
        self._settle()  # No hook runs after a KeyboardInterrupt.
        module, group = next(iter(self._groups.items()))
        if _group_of(module) is not group:  # diffusers makes new groups whenever a LoRA comes or goes.
            self._take_over()
        self._is_on_card = self._is_in_call = True

    @torch.compiler.disable
    def _settle(self, *unused: object) -> None:
        """Clear up after a call, which may have been cut short."""
        self._ahead, self._is_in_call = None, False
        if self._previous is not None:
            self._following.pop(self._previous, None)
        for group in self._running:
            _copy_home(group)
        self._running, self._previous = {}, None

    @torch.compiler.disable
    def _arrive(self, group: ModuleGroup) -> None:
        copies = self._take_ahead(group) or self._send(group).awaited(self._device)
        if self._is_in_call:  # A backward pass, or a layer that is called alone, has another order.
            if self._previous is not None:
                self._following[self._previous] = group
            self._previous = group
            if following := self._following.get(group):
                self._ahead = following, self._send(following)
        tensors = _tensors(group)
        self._running.setdefault(group, [(tensor, tensor.data) for tensor in tensors])
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data = copy

    @torch.compiler.disable
    def _leave(self, group: ModuleGroup) -> None:
        """The host still has the weights, so nothing is copied back."""
        for tensor, data in self._running.pop(group, ()):
            tensor.data = data

    def _send(self, group: ModuleGroup) -> Transfer:
        self._lane = self._lane or CopyLane(self._device, self._buffer_bytes)
        return self._lane.send([tensor.data for tensor in _tensors(group)])

    def _take_ahead(self, wanted: ModuleGroup) -> list[Tensor] | None:
        """What was fetched ahead, if it is that group's. Otherwise it is dropped."""
        if self._ahead is None:
            return None
        (group, transfer), self._ahead = self._ahead, None
        return transfer.awaited(self._device) if group is wanted else None


def is_offloaded_by_block(model: nn.Module) -> bool:
    return any(_group_of(module) for module in model.modules())


def _group_of(module: nn.Module) -> ModuleGroup | None:
    """diffusers has no public way to its groups."""
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    group = getattr(hooks.get("group_offloading"), "group", None)
    return group if all(hasattr(group, name) for name in GROUP_ATTRIBUTES) else None


def _tensors(group: ModuleGroup) -> list[Tensor]:
    held = (tensor for module in group.modules for tensor in (*module.parameters(), *module.buffers()))
    return [*held, *group.parameters, *group.buffers]


def _is_plain(group: ModuleGroup) -> bool:
    return all(type(tensor) in (Tensor, nn.Parameter) for tensor in _tensors(group))


def _copy_home(group: ModuleGroup) -> None:
    """As diffusers does. Weights that were on the card between calls may have been changed there."""
    type(group).offload_(group)


def _stay() -> None:
    pass
