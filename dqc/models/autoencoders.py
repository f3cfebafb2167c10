"""The parts of an autoencoder that dqc knows: its upsamplers, and its decoder's blocks."""

from __future__ import annotations

import inspect

from torch import nn

from dqc.models import structure
from dqc.models.mixins import original_class

UPSAMPLE_2D = "diffusers.models.upsampling.Upsample2D"
NEAREST_UPSAMPLERS = (
    "torch.nn.modules.upsampling.Upsample",
    "diffusers.models.autoencoders.autoencoder_kl_wan.WanUpsample",
    "diffusers.models.autoencoders.autoencoder_kl_qwenimage.QwenImageUpsample",
)


def class_path(module: nn.Module) -> str:
    """Of the very class that the model built. A subclass of a known one may compute anything."""
    kind = original_class(type(module))
    return f"{kind.__module__}.{kind.__name__}"


def upsampled_layer(module: nn.Module) -> str | None:
    """If all that the module does is nearest upsampling by two and a plain 3×3 convolution: that layer's name."""
    name, settings = None, vars(module)
    if class_path(module) == UPSAMPLE_2D and settings["interpolate"] and module.norm is None:
        name = "conv" if settings["name"] == "conv" else "Conv2d_0"
    elif class_path(module) == "torch.nn.modules.container.Sequential":
        names = [name for name, _ in module.named_children()]
        name = names[1] if len(names) == 2 and _doubles(module.get_submodule(names[0])) else None
    layer = getattr(module, name or "", None)
    if not isinstance(layer, nn.Conv2d) or class_path(layer) != "torch.nn.modules.conv.Conv2d":
        return None
    shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return name if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") else None


def follows_upsampling(model: nn.Module, layer_name: str) -> bool:
    parent, _, name = layer_name.rpartition(".")
    return upsampled_layer(model.get_submodule(parent)) == name


def decoder_blocks(autoencoder: nn.Module) -> list[nn.Module]:
    """Those that can be compiled. One that takes a cache of frames would compile again for each place in that cache."""
    blocks = (block for name, block in structure.repeated_blocks(autoencoder).items() if name.startswith("decoder."))
    return [block for block in blocks if not any("cache" in name for name in _arguments(block))]


def _arguments(block: nn.Module) -> list[str]:
    return list(inspect.signature(type(block).forward).parameters)


def _doubles(module: nn.Module) -> bool:
    is_known = isinstance(module, nn.Upsample) and class_path(module) in NEAREST_UPSAMPLERS
    return is_known and module.mode in ("nearest", "nearest-exact") and module.scale_factor in (2, (2, 2))
