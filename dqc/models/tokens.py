"""Which tokens of a denoiser's self-attention are the picture that it is making.

The others are text, sound and conditioning. An attention layer sees one sequence, and each family joins these in its
own order, so the order is listed here, and the lengths are read from the denoiser's arguments. Nothing is guessed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dqc.models.structure import attention_layers

Arguments = Mapping[str, Any]
# The sequence, in the parts that context parallelism splits one by one. Each broadcasts to [batch, its tokens], and
# is True for the picture's.
Parts = list[Tensor]
TEXT_ARGUMENTS = ("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds")
# Z-Image pads its picture and its text each to a multiple of this.
Z_IMAGE_MULTIPLE = 32


class Layout(NamedTuple):
    # Matches the names of the layers that attend over the sequence. None: every attention layer.
    layers: str | None
    # From the model's config and a call's arguments. None: this call's sequence is not known.
    read: Callable[[Any, Arguments], Parts | None]

    def layers_of(self, model: nn.Module) -> dict[str, nn.Module]:
        if self.layers is None:
            layers = attention_layers(model)
        else:
            layers = {name: layer for name, layer in model.named_modules() if re.fullmatch(self.layers, name)}
        return {name: layer for name, layer in layers.items() if not getattr(layer, "is_cross_attention", False)}

    def picture_tokens(self, model: Any, arguments: Arguments) -> Tensor | None:
        """A mask on the CPU that broadcasts to [batch, tokens], in the order that attention sees them."""
        if (parts := self.read(getattr(model, "config", None), arguments)) is None:
            return None
        if len(parts) == 1:
            return parts[0].cpu()
        parallelism = model._parallel_config and model._parallel_config.context_parallel_config
        if parallelism and not model._cp_plan:  # A plan of the user's own may split before or after the parts join.
            return None
        # Each rank joins its own pieces of the parts, and Ulysses then puts the ranks one after another.
        pieces = [part.cpu().tensor_split(parallelism.ulysses_degree if parallelism else 1, 1) for part in parts]
        return torch.cat([piece for rank in zip(*pieces, strict=True) for piece in rank], 1)


def layout_of(model: nn.Module) -> Layout | None:
    """A subclass that has its own `forward` may have its own order."""
    author = next(base for base in type(model).__mro__ if "forward" in vars(base))
    return LAYOUTS.get(author.__name__) if author.__module__.startswith("diffusers.") else None


def _run(tokens: int, is_picture: bool) -> Tensor:
    return torch.full((1, tokens), is_picture, device="cpu")


def _text(arguments: Arguments) -> Tensor:
    return _run(sum(arguments[name].shape[1] for name in TEXT_ARGUMENTS if arguments.get(name) is not None), False)


def _patches(config: Any, latents: Tensor) -> int:
    """In one frame."""
    return math.prod(side // config.patch_size for side in latents.shape[-2:])


def _every_token(config: Any, arguments: Arguments) -> Parts:
    return [_run(1, True)]


def _noisiest(config: Any, arguments: Arguments) -> Parts:
    """Where each token has a timestep, given frames and references are those with less noise."""
    timesteps = torch.atleast_1d(arguments["timestep"])
    timesteps = timesteps.reshape(len(timesteps), -1)
    return [timesteps == timesteps.amax(1, keepdim=True)]


def _flux(config: Any, arguments: Arguments) -> Parts:
    """A position's first coordinate numbers the pictures, and references have the higher numbers."""
    positions = arguments["img_ids"]
    pictures = (positions[0] if positions.ndim == 3 else positions)[None, :, 0]
    return [_text(arguments), pictures == pictures.min()]


def _qwen_image(config: Any, arguments: Arguments) -> Parts:
    """The first shape is the picture's, and any others are those of the pictures to edit."""
    shapes = arguments["img_shapes"][0]
    picture = math.prod(shapes if isinstance(shapes[0], int) else shapes[0])
    return [_text(arguments), torch.arange(arguments["hidden_states"].shape[1], device="cpu")[None] < picture]


def _sd3(config: Any, arguments: Arguments) -> Parts:
    return [_run(_patches(config, arguments["hidden_states"]), True), _text(arguments)]


def _hunyuan_video(config: Any, arguments: Arguments) -> Parts:
    latents = arguments["hidden_states"]
    patches = _patches(config, latents)
    video = _run(latents.shape[2] // config.patch_size_t * patches, True)
    if config.get("image_condition_type") == "token_replace":  # The first frame is the given picture.
        video[:, :patches] = False
    return [video, _text(arguments)]


def _cogvideox(config: Any, arguments: Arguments) -> Parts:
    latents = arguments["hidden_states"]
    frames = latents.shape[1] // (config.patch_size_t or 1)
    return [_text(arguments), _run(frames * _patches(config, latents), True)]


def _z_image(config: Any, arguments: Arguments) -> Parts | None:
    """Each sample has its own lengths. With references, a sample is a list, and the order is another."""
    if isinstance(arguments["x"][0], list):
        return None
    patch = arguments["f_patch_size"] * arguments["patch_size"] ** 2
    samples = []
    for latents, text in zip(arguments["x"], arguments["cap_feats"], strict=True):
        picture = math.prod(latents.shape[1:]) // patch
        tokens = sum(count + -count % Z_IMAGE_MULTIPLE for count in (picture, len(text)))
        samples.append(torch.arange(tokens, device="cpu") < picture)
    return [pad_sequence(samples, batch_first=True)]


def _minimax_h3(config: Any, arguments: Arguments) -> Parts:
    """The caller packs the sequence. The rows that are being made come last, with a timestep of their own."""
    rows = arguments["video_indices" if "video_indices" in arguments else "image_indices"].cpu()
    timesteps = arguments["timestep_indices"].cpu()
    is_in_last_run = rows[-1] - rows == torch.arange(len(rows), device="cpu").flip(0)
    is_picture = _run(len(timesteps), False)
    is_picture[0, rows] = is_in_last_run & (timesteps[rows] == timesteps[rows[-1]])
    return [is_picture]


JOINT, SELF = r"(single_)?transformer_blocks\.\d+\.attn", r".*\.attn1"
EVERY_TOKEN = Layout(None, _every_token)
# By the name of diffusers' class.
LAYOUTS = {
    "FluxTransformer2DModel": Layout(JOINT, _flux),
    "Flux2Transformer2DModel": Layout(JOINT, _flux),
    "ChromaTransformer2DModel": Layout(JOINT, _flux),
    "QwenImageTransformer2DModel": Layout(JOINT, _qwen_image),
    "SD3Transformer2DModel": Layout(JOINT, _sd3),
    "ZImageTransformer2DModel": Layout(r"layers\.\d+\.attention", _z_image),
    "HunyuanVideoTransformer3DModel": Layout(JOINT, _hunyuan_video),
    "HunyuanVideo15Transformer3DModel": Layout(JOINT, _hunyuan_video),
    "MiniMaxH3Transformer3DModel": Layout(JOINT, _minimax_h3),
    "MiniMaxH3ImageTransformer2DModel": Layout(JOINT, _minimax_h3),
    "CogVideoXTransformer3DModel": Layout(SELF, _cogvideox),
    # In these, text and sound have layers of their own.
    "WanTransformer3DModel": Layout(SELF, _noisiest),
    "LTXVideoTransformer3DModel": Layout(SELF, _noisiest),
    "LTX2VideoTransformer3DModel": Layout(SELF, _noisiest),
    "PixArtTransformer2DModel": Layout(SELF, _every_token),
    "UNet2DConditionModel": Layout(SELF, _every_token),
}
