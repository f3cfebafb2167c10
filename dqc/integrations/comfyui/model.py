"""ComfyUI's model around a denoiser that dqc loaded."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import comfy.model_patcher
import comfy.ops
import comfy.sd
from torch import Tensor, nn

from dqc.checkpoint.tensor_files import some_names
from dqc.errors import DqcError
from dqc.integrations.comfyui.linear import PackedLinear
from dqc.integrations.comfyui.loading import Denoiser
from dqc.integrations.comfyui.patches import Patch
from dqc.layers.step_policy import follow_steps

PREFIX = "diffusion_model."


class Patcher(comfy.model_patcher.ModelPatcher):
    """It hands packed layers their patches, in place of merging them."""

    def load(self, *args: Any, **kwargs: Any) -> None:
        if self.model.current_weight_patches_uuid != self.patches_uuid:
            for key, layer in self.model.packed_layers.items():
                layer.set_patches(self._patches_of(key), self.model.get_dtype_inference())
        super().load(*args, **kwargs)

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return None if key in self.model.packed_layers else super().patch_weight_to_device(key, *args, **kwargs)

    def model_size(self) -> int:
        """With the factors of its LoRAs, which stay beside the weights."""
        values = sum(patch.factor_values for key in self.model.packed_layers for patch in self._patches_of(key))
        return self.model.unpatched_size + values * self.model.get_dtype_inference().itemsize

    def add_hook_patches(self, hook: Any, patches: Mapping[Any, Any], *args: Any, **kwargs: Any) -> Any:
        keys = {key if isinstance(key, str) else key[0] for key in patches}
        if not keys.isdisjoint(self.model.packed_layers):
            raise DqcError("A hook's LoRA is written into the weights, and dqc's are read-only. Use Load LoRA instead.")
        return super().add_hook_patches(hook, patches, *args, **kwargs)

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DqcError("ComfyUI cannot save dqc's layers. Write a checkpoint with `dqc quantize`.")

    def _patches_of(self, key: str) -> list[Patch]:
        return [Patch(*patch) for patch in self.patches.get(key, ())]


def build_patcher(denoiser: Denoiser) -> Patcher:
    family = type(denoiser.skeleton).__name__
    options = {"custom_operations": _operations(denoiser.packed)}
    try:
        # Dynamic VRAM fetches weights and merges LoRAs below the layers, so the classic patcher runs these.
        stock = comfy.sd.load_diffusion_model_state_dict(
            dict(denoiser.tensors), options, denoiser.header, disable_dynamic=True
        )
    except (RuntimeError, ValueError) as error:
        raise DqcError(
            f"ComfyUI cannot build this {family}, whose sizes are not the published ones: {error}"
        ) from error
    if stock is None:
        raise DqcError(f"This ComfyUI does not know {family}. Update ComfyUI.")
    model, network = stock.model, stock.model.diffusion_model
    _require_same_tensors(model.model_config.process_unet_state_dict(dict(denoiser.tensors)), network, family)

    model.packed_layers = {}
    for name, weight in denoiser.packed.items():
        blank = network.get_submodule(name)
        if not isinstance(blank, _Linear) or (blank.out_features, blank.in_features) != weight.packing.shape:
            raise DqcError(f"ComfyUI's {name} is not the layer that dqc quantized. Add it to the recipe's `ignore`.")
        layer = PackedLinear(PREFIX + name, weight, blank.bias, model.get_dtype_inference())
        network.set_submodule(name, layer)
        model.packed_layers[layer.key] = layer
    if denoiser.fold:
        folded = (layer for layer in model.packed_layers.values() if layer.packing.is_folded)
        next(folded).fold_tolerance = denoiser.fold.tolerance
    if denoiser.wide_steps:
        follow_steps(network, denoiser.wide_steps)
    model.unpatched_size = stock.model_size()
    return Patcher(model, stock.load_device, stock.offload_device)


class _Linear(comfy.ops.manual_cast.Linear):
    """It takes memory only once it is given an unquantized weight."""

    packed: Collection[str] = ()

    def __init__(self, in_features: int, out_features: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(1, out_features, *args, **kwargs)
        self.in_features = in_features

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if prefix.removesuffix(".") in self.packed:
            state = state | {f"{prefix}weight": self.weight}
        else:
            self.weight.data = self.weight.new_empty(self.out_features, self.in_features)
        super()._load_from_state_dict(state, prefix, *others)


def _operations(packed: Collection[str]) -> type:
    linear = type("Linear", (_Linear,), {"packed": frozenset(packed)})
    return type("Operations", (comfy.ops.manual_cast,), {"Linear": linear})


def _require_same_tensors(given: Mapping[str, Tensor], network: nn.Module, family: str) -> None:
    """ComfyUI only logs a difference, and then runs on whatever the memory held."""
    wanted = network.state_dict().keys()
    if missing := sorted(wanted - given.keys()):
        raise DqcError(f"ComfyUI takes this {family} for a model with {some_names(missing)}. Update ComfyUI and dqc.")
    if spare := sorted(name for name, tensor in given.items() if tensor.numel() and name not in wanted):
        raise DqcError(f"ComfyUI's {family} has no place for {some_names(spare)}. Update ComfyUI and dqc.")
