"""Rewrites of an autoencoder's blocks that keep their function, and change no tensor or name.

- Pictures are kept with their channels last, as convolution kernels want them.
- Nearest upsampling and its convolution become one layer, with 4 multiplications for 9.
- Around a W8A8 layer, the norm and SiLU move into its quantizer, and the residual sum into its last step.

Hooks, adapters, gradients and other padding than zeros need the separate layers, so a block that has any runs those.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.kernels.convolution import Norm
from dqc.layers.conv import QuantConv, is_patched
from dqc.models.autoencoders import UPSAMPLE_2D, class_path, upsampled_layer
from dqc.models.mixins import joined
from dqc.quant_methods.convolution import transposed_weight

RESNET = "diffusers.models.resnet.ResnetBlock2D"
_WAN = "diffusers.models.autoencoders.autoencoder_kl_wan.Wan"
_QWEN_IMAGE = "diffusers.models.autoencoders.autoencoder_kl_qwenimage.QwenImage"
# A residual block -> its norm and its convolution.
CAUSAL_BLOCKS = {f"{stem}ResidualBlock": (f"{stem}RMS_norm", f"{stem}CausalConv3d") for stem in (_WAN, _QWEN_IMAGE)}


def fuse_convolutions(model: nn.Module) -> None:
    for block in model.modules():
        if not isinstance(block, Fused) and (fused := _fused_class(block)):
            block.__class__ = joined(type(block).__name__, fused, type(block))
    for part in model.children():
        if is_fused(part) and _as_contiguous not in part._forward_hooks.values():
            part.register_forward_hook(_as_contiguous)


def unfuse_convolutions(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Fused):
            block.__class__ = type(block).__bases__[-1]
        for key in [key for key, hook in block._forward_hooks.items() if hook is _as_contiguous]:
            del block._forward_hooks[key]


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(block, Fused) for block in model.modules())


def can_fuse(model: nn.Module) -> bool:
    return any(map(_fused_class, model.modules()))


class Fused(nn.Module):
    def extra_repr(self) -> str:
        return "fused"


class _Resnet(Fused):
    def forward(self: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        x = input_tensor.contiguous(memory_format=torch.channels_last)
        if temb is not None or not _can_skip_layers(self, x):
            return super().forward(x, temb, *args, **kwargs)
        hidden = _after_group_norm(self.norm1, self.conv1, x, None)
        shortcut = x if self.conv_shortcut is None else self.conv_shortcut(x)
        return _after_group_norm(self.norm2, self.conv2, hidden, shortcut)


class _CausalResnet(Fused):
    def forward(self: Any, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: Any = None) -> Tensor:
        x, feat_idx = x.contiguous(memory_format=torch.channels_last_3d), feat_idx or [0]
        if not _can_skip_layers(self, x):
            return super().forward(x, feat_cache, feat_idx)
        hidden = _after_rms_norm(self.norm1, self.conv1, x, None, feat_cache, feat_idx)
        return _after_rms_norm(self.norm2, self.conv2, hidden, self.conv_shortcut(x), feat_cache, feat_idx)


class _Upsample2D(Fused):
    def forward(self: Any, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        x = hidden_states.contiguous(memory_format=torch.channels_last)
        layer = self.conv if self.name == "conv" else self.Conv2d_0
        result = _upsample_and_convolve(layer, x) if output_size is None else None
        return super().forward(x, output_size, *args, **kwargs) if result is None else result


class _UpsamplingPair(Fused):
    def forward(self: Any, input: Tensor) -> Tensor:
        x = input.contiguous(memory_format=torch.channels_last)
        result = _upsample_and_convolve(self[1], x)
        return super().forward(x) if result is None else result


def _fused_class(block: Any) -> type[Fused] | None:
    path = class_path(block)
    if upsampled_layer(block):
        return _Upsample2D if path == UPSAMPLE_2D else _UpsamplingPair
    if path not in (RESNET, *CAUSAL_BLOCKS) or type(block.nonlinearity) is not nn.SiLU:
        return None
    norms, layers = (block.norm1, block.norm2), (block.conv1, block.conv2)
    if path in CAUSAL_BLOCKS:
        norm_path, layer_path = CAUSAL_BLOCKS[path]
        is_plain = all(class_path(norm) == norm_path and norm.channel_first for norm in norms)
        return _CausalResnet if is_plain and all(class_path(layer) == layer_path for layer in layers) else None
    is_plain = all(type(norm) is nn.GroupNorm and norm.affine for norm in norms) and block.output_scale_factor == 1
    is_plain &= all(class_path(layer) == "torch.nn.modules.conv.Conv2d" for layer in layers)
    is_plain &= all(getattr(layer, "padding_mode", None) == "zeros" for layer in layers)
    has_more = block.upsample or block.downsample or block.time_emb_proj or block.time_embedding_norm == "scale_shift"
    return _Resnet if is_plain and not has_more else None


def _can_skip_layers(block: Any, x: Tensor) -> bool:
    """Whether two kernels can stand for all of a residual block but its shortcut."""
    layers = block.conv1, block.conv2
    if not all(isinstance(layer, QuantConv) and layer.spec.layout == "channels_last" for layer in layers):
        return False
    if not all(map(_pads_with_zeros, layers)):
        return False
    if torch.is_grad_enabled() and (x.requires_grad or any(tensor.requires_grad for tensor in block.parameters())):
        return False
    is_watched = any(_is_watched(layer) for layer in (*layers, block.norm1, block.norm2, block.nonlinearity))
    return not is_watched and not (block.dropout.training and block.dropout.p > 0)


def _pads_with_zeros(layer: nn.Module) -> bool:
    """Asked at each call, since scripts for seamless textures change it once the model is loaded."""
    return getattr(layer, "padding_mode", None) == "zeros" and not is_patched(layer)


def _is_watched(layer: nn.Module) -> bool:
    """Offloading replaces the `forward` of a layer, to fetch its weights."""
    return "forward" in layer.__dict__ or len(layer._forward_hooks) + len(layer._forward_pre_hooks) > 0


def _after_group_norm(norm: nn.GroupNorm, layer: QuantConv, x: Tensor, residual: Tensor | None) -> Tensor:
    geometry = layer.geometry(layer.stride, layer.padding, layer.dilation)
    return layer.convolve(x, layer.bias, geometry, Norm(norm.weight, norm.bias, norm.num_groups, norm.eps), residual)


def _after_rms_norm(
    norm: Any, layer: QuantConv, x: Tensor, residual: Tensor | None, cache: list[Any] | None, place: list[int]
) -> Tensor:
    """The norm is of each pixel alone, so the cache can hold the last chunk's frames as they were before it."""
    frames, (depth, height, width) = x, layer.kernel_size
    if cache is not None:
        if (earlier := cache[place[0]]) is not None:
            frames = torch.cat([earlier.to(x.device).movedim(1, -1), x.movedim(1, -1)], 1).movedim(-1, 1)
        cache[place[0]] = frames[:, :, 1 - depth :].clone()
        place[0] += 1
    missing_frames = depth - 1 - (frames.shape[2] - x.shape[2])
    geometry = layer.geometry(layer.stride, (0, height // 2, width // 2), layer.dilation)
    geometry = geometry._replace(before=(missing_frames, height // 2, width // 2))
    shift = norm.bias.flatten() if isinstance(norm.bias, Tensor) else None
    return layer.convolve(
        frames, layer.bias, geometry, Norm(norm.gamma.flatten().float() * norm.scale, shift), residual
    )


def _upsample_and_convolve(layer: nn.Module, x: Tensor) -> Tensor | None:
    """None if the layer must be given the upsampled picture."""
    if not _pads_with_zeros(layer):
        return None
    if isinstance(layer, QuantConv) and layer.spec.layout == "upsampling":
        return layer(x, upsample=True)
    if type(layer) is nn.Conv2d and not _is_watched(layer):
        return F.conv_transpose2d(x, transposed_weight(layer.weight), layer.bias, stride=2, padding=1)
    return None


def _as_contiguous(part: nn.Module, inputs: Any, output: Any) -> Any:
    """What leaves the encoder or the decoder is laid out as it would be without the rewrites."""
    return output.contiguous() if isinstance(output, Tensor) else output
