"""A packed weight as a layer of ComfyUI's, which loads, offloads and patches it like its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.lora
import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.errors import DqcError, warn_once
from dqc.integrations.comfyui.packed import PackedWeight
from dqc.integrations.comfyui.patches import Patch, joined_factors
from dqc.layers.folded import CURE
from dqc.layers.weight_view import WeightView
from dqc.rewrites.fold.guards import share_outside


@dataclass
class _Transfer:
    """What `cast_bias_weight` reads of a layer. It then copies on ComfyUI's offload streams."""

    weight: Tensor
    bias: Tensor | None
    bias_function: list[Callable[[Tensor], Tensor]]
    weight_function: tuple[()] = ()


class PackedLinear(nn.Linear):
    storage: nn.Parameter
    lora_down: Tensor | None
    lora_up: Tensor | None

    def __init__(self, name: str, weight: PackedWeight, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.key, self.packing, self.compute_dtype = f"{name}.weight", weight.packing, dtype
        self.out_features, self.in_features = weight.packing.shape
        self.register_parameter("storage", nn.Parameter(weight.storage, requires_grad=False))
        self.register_parameter("bias", bias)
        self.register_buffer("lora_down", None)
        self.register_buffer("lora_up", None)
        # All the patches, if any of them is more than a plain LoRA.
        self.dense_patches: Sequence[Patch] = ()
        # Set in one folded layer, which checks the input that they all get.
        self.fold_tolerance: float | None = None
        # ComfyUI offloads the layers that have these, and writes them.
        self.comfy_cast_weights = False
        self.weight_function: list[Callable[[Tensor], Tensor]] = []
        self.bias_function: list[Callable[[Tensor], Tensor]] = []

    def set_patches(self, patches: Sequence[Patch], dtype: torch.dtype) -> None:
        """`dtype` is the one that the model computes in."""
        self.lora_down, self.lora_up, self.dense_patches = None, None, ()
        if not all(patch.is_plain_lora for patch in patches):
            self._require_patchable(patches)
            warn_once("A patch that is no plain LoRA, such as a DoRA or a LoKr, is worked out anew on every step.")
            self.dense_patches = patches
        elif patches:
            down, up = joined_factors(self.key, patches, self.packing.shape)
            self.lora_down, self.lora_up = down.to(dtype), up.to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        x = input.reshape(-1, input.shape[-1]).contiguous()
        if self.storage.device == x.device and not self.comfy_cast_weights and not self.bias_function:
            result = self._multiply(x, self.storage, None if self.bias is None else self.bias.to(x.dtype))
        else:
            transfer = _Transfer(self.storage, self.bias, self.bias_function)
            options = {"dtype": torch.uint8, "device": x.device, "bias_dtype": x.dtype, "offloadable": True}
            with comfy.ops.CastBiasWeightContext(transfer, **options) as (storage, bias):
                result = self._multiply(x, storage, bias)
        if self.lora_down is not None and self.lora_up is not None:
            result = torch.addmm(result, F.linear(x, self.lora_down.to(x)), self.lora_up.to(x).T)
        return result.view(*input.shape[:-1], self.out_features)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only. ComfyUI takes sizes from it, and a merge reads it."""
        like = torch.empty(self.packing.shape, dtype=self.compute_dtype, device="meta")
        return WeightView(like, self.storage.device, self._read_weight)

    def _multiply(self, x: Tensor, storage: Tensor, bias: Tensor | None) -> Tensor:
        if self.fold_tolerance is not None:
            self._require_in_span(x, storage, self.fold_tolerance)
        result, update = self.packing.multiply(storage, x, bias), self._dense_update(storage)
        return result if update is None else torch.addmm(result, x, update.to(x.dtype).T)

    def _read_weight(self) -> Tensor:
        if self.packing.is_folded:
            raise DqcError(f"{self.key} is folded, so it cannot be merged into another model. {CURE}")
        return self.packing.dense(self.storage).to(self.compute_dtype)

    def _dense_update(self, storage: Tensor) -> Tensor | None:
        # ComfyUI hands an offloaded layer its patches as a function too, and those are counted already.
        functions = [function for function in self.weight_function if not hasattr(function, "is_lowvram_patch")]
        if not functions and not self.dense_patches:
            return None
        weight = self.packing.dense(storage)
        patched = comfy.lora.calculate_weight(self.dense_patches, weight.clone(), self.key)
        for function in functions:
            patched = function(patched)
        return patched - weight

    def _require_patchable(self, patches: Sequence[Patch]) -> None:
        if tuple(comfy.lora.calculate_shape(patches, self.weight, self.key)) != self.packing.shape:
            raise DqcError(f"A patch resizes {self.key}, which is quantized. Add that layer to the recipe's `ignore`.")
        if self.packing.is_folded and any(patch.reads_the_weight for patch in patches):
            raise DqcError(f"A DoRA or its like needs the whole of {self.key}, which is folded. {CURE}")

    @torch.compiler.disable
    def _require_in_span(self, x: Tensor, storage: Tensor, tolerance: float) -> None:
        if not (share_outside(x, self.packing.basis(storage)) <= tolerance).all():
            raise DqcError(
                "The modulation is folded, and a LoRA has changed the time embedder, or the sigmas are out of range. "
                f"Merge such a LoRA with `dqc quantize --lora`. Or: {CURE}"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """ComfyUI adds up a state dict's bytes, and patches only the weights that it names."""
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        destination[f"{prefix}weight"] = destination.pop(f"{prefix}storage")
