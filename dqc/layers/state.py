"""Make the state dicts of a quantized model safe for code that expects an unquantized one's, and the reverse."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from typing import Any

from torch import Tensor, nn

from dqc.errors import DqcError
from dqc.layers.base import CHANNELS_LAST_KEY, CODING_KEY, MARKS, ROTATION_KEY, QuantLayer
from dqc.layers.folded import FOLDED_WEIGHT, FoldedLinear

# The layers that store something else in place of their weight.
Replaced = QuantLayer | FoldedLinear


class _State(OrderedDict[str, Tensor]):
    """It answers for each layer's `weight`, which FLUX's LoRA loader asks for.

    Those weights are not listed, so offloading and saving see only what is really stored.
    """

    model: nn.Module

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._layer_of(str(key)) is not None

    def __missing__(self, key: str) -> Tensor:
        if (layer := self._layer_of(key)) is None:
            raise KeyError(key)
        return layer.unfolded() if isinstance(layer, FoldedLinear) else layer.weight

    def keys(self) -> Any:
        """To `load_state_dict`, it lists a layer's weight in place of its fields if the receiver has that weight.

        diffusers builds ControlNets so, with `strict=False`, which would leave them random. torch tells a state dict
        nothing of its receiver, so only the caller's frame can.
        """
        caller = sys._getframe(1)
        if caller.f_code is not nn.Module.load_state_dict.__code__:
            return super().keys()
        wanted = dict(caller.f_locals["self"].named_parameters(remove_duplicate=False))
        names = dict.fromkeys(self)
        for name, layer in self.model.named_modules():
            if isinstance(layer, Replaced) and (weight := _key(layer.weight_name(name))) in wanted and weight in self:
                for field in (*layer.fields, *MARKS):
                    names.pop(_key(f"{name}.{field}"), None)
                names[weight] = None
        return names.keys()

    def __reduce__(self) -> Any:
        metadata = {name: value for name, value in vars(self).items() if name != "model"}
        return OrderedDict, (), metadata, None, iter(self.items())

    def copy(self) -> Any:
        return OrderedDict(self)

    def _layer_of(self, weight_name: str) -> Replaced | None:
        for name in (weight_name, weight_name.rpartition(".")[0]):
            if super().__contains__(_key(f"{name}.weight_codes")) or super().__contains__(f"{name}.{FOLDED_WEIGHT}"):
                layer = self.model.get_submodule(name)
                if isinstance(layer, Replaced) and _key(layer.weight_name(name)) == weight_name:
                    return layer
        return None


def answer_for_weights(model: nn.Module) -> None:
    """On every module around a quantized layer, since a block's state dict is taken and loaded as well as a model's."""
    for module in model.modules():
        if any(isinstance(inner, Replaced) for inner in module.modules()):
            module._register_state_dict_hook(_wrap)  # torch's public hook may not replace the dict.
            module.register_load_state_dict_pre_hook(_require_fit)


def _key(name: str) -> str:
    return name.removeprefix(".")


def _wrap(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> _State | None:
    if prefix:
        return None
    wrapped = _State(state.items())
    vars(wrapped).update(getattr(state, "__dict__", {}), model=model)
    return wrapped


def _require_fit(module: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    """The outermost module's call comes before any tensor is copied, so a refusal leaves the model as it was."""
    given: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        owner, _, field = key.rpartition(".")
        if field != "bias":
            given[owner][field] = tensor
    metadata = getattr(state, "_metadata", None) or {}
    for name, layer in module.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(layer, Replaced) and _key(layer.weight_name(name)) in state:
            raise DqcError(f"{name} is quantized, and the state dict's is not. Call dqc.update_weights(model, state).")
        if misfit := _misfit(layer, given[name], metadata.get(name, {})):
            raise DqcError(
                f"The state dict does not fit {name or 'the layer'}: {misfit}. Load it as it was saved, with no cast, "
                "into a model quantized by the same recipe; or use dqc.save and dqc.load."
            )


def _misfit(layer: nn.Module, given: dict[str, Tensor], metadata: dict[str, Any]) -> str | None:
    if isinstance(layer, FoldedLinear) and given:
        if FOLDED_WEIGHT not in given:
            return "it is folded in this model, and not there, as with `fold_modulation: false`"
        return None if given[FOLDED_WEIGHT].shape == layer.weight_folded.shape else "it is folded to another rank there"
    if FOLDED_WEIGHT in given:
        return "it is folded there, and not in this model"
    if not isinstance(layer, QuantLayer):
        return "it is quantized there, and not in this model" if "weight_codes" in given else None
    rotation, is_channels_last = given.pop(ROTATION_KEY, None), given.pop(CHANNELS_LAST_KEY, None) is not None
    if not given:
        return None
    if is_channels_last != (layer.spec.layout != "dense"):
        theirs = "W8A8 with channels last" if is_channels_last else "weight-only (`activations: none`)"
        return f"it is {theirs} there, and {layer.coding} in this model"
    # safetensors drops the metadata, and the first release wrote none.
    if (coding := metadata.get(CODING_KEY, layer.coding)) != layer.coding:
        return f"it is {coding} there, and {layer.coding} in this model"
    if given.keys() != layer.fields.keys():
        return f"it has {', '.join(given)}, and {layer.spec.label} needs {', '.join(layer.fields)}"
    for field, tensor in given.items():
        if (tensor.dtype, tensor.shape) != ((own := getattr(layer, field)).dtype, own.shape):
            theirs, ours = (f"{one.dtype} {list(one.shape)}" for one in (tensor, own))
            return f"its {field} is {theirs}, and {layer.spec.label} stores {ours}"
    group = layer.usual_rotation_group if rotation is None else int(rotation)
    if CODING_KEY not in metadata and group != layer.rotation_group:
        source = f"with no {ROTATION_KEY}, it is" if rotation is None else "it is"
        return f"{source} {layer.coding_with(group)} there, and {layer.coding} in this model"
    return None
