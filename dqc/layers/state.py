"""Let `state_dict()["layer.weight"]` answer for a quantized layer, as FLUX's LoRA loader expects."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from dqc.layers.base import QuantLayer


class _State(OrderedDict[str, Tensor]):
    """The dense weights are not listed, so offloading and saving see only what is really stored."""

    model: nn.Module

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(f"{key}_codes")

    def __missing__(self, key: str) -> Tensor:
        if key in self and isinstance(layer := self.model.get_submodule(key.rpartition(".")[0]), QuantLayer):
            return layer.weight
        raise KeyError(key)

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)

    def copy(self) -> Any:
        return OrderedDict(self)


def answer_for_weights(model: nn.Module) -> None:
    # torch's public hook may not replace the dict.
    model._register_state_dict_hook(_wrap)


def _wrap(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> _State | None:
    if prefix:
        return None
    wrapped = _State(state)
    vars(wrapped).update(getattr(state, "__dict__", {}), model=model)
    return wrapped
