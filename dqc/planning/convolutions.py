"""Which convolutions quantize their activations too, and which autoencoders get the exact rewrites."""

from __future__ import annotations

from torch import nn

from dqc.models.autoencoders import follows_upsampling
from dqc.models.components import is_autoencoder
from dqc.planning.recipe import Recipe, Setting
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.convolution import can_convolve, spec_for_convolution
from dqc.rewrites.fused_convolutions import can_fuse
from dqc.speedups.fused_convolutions import FusedConvolutions

FUSION = FusedConvolutions.key
UNCALIBRATED = {"smoothing": False, "low_rank": 0, "gptq": False, "static_activations": False}


def w8a8_spec(component: str, model: nn.Module, name: str, setting: Setting, recipe: Recipe) -> QuantSpec | None:
    """None if the layer is to be weight-only. `setting` is the model's recipe, or one of that recipe's overrides.

    A denoiser's errors add up over its steps, so there only an override that names the activations chooses W8A8.
    """
    layer, spec = model.get_submodule(name), setting.spec
    is_chosen = is_autoencoder(component, model) or (setting is not recipe and setting.activations is not None)
    if not (
        is_chosen and spec and can_convolve(spec) and isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.groups == 1
    ):
        return None
    is_merged = follows_upsampling(model, name) and is_fused(component, model, recipe)
    return spec_for_convolution(spec, layer.in_channels, is_merged)


def is_fused(component: str, model: nn.Module, recipe: Recipe) -> bool:
    """`recipe` is the model's own. Unless it says otherwise, the rewrites come with W8A8 convolutions."""
    by_default = recipe.spec is not None and can_convolve(recipe.spec)
    return bool(recipe.speedups.get(FUSION, by_default)) and is_autoencoder(component, model) and can_fuse(model)
