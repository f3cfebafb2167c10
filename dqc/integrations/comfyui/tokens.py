"""Which tokens are the picture's in ComfyUI's models, as `models/tokens.py` says it of diffusers'."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dqc.models.tokens import Arguments, Layout, Parts

# With these, Wan joins other frames to the sequence.
WAN_EXTRAS = ("time_dim_concat", "reference_latent", "context_latents")


def _patches(latent: Tensor, side: int) -> int:
    """Of all its frames. ComfyUI pads a side to whole patches."""
    *frames, height, width = latent.shape[2:]
    return math.prod(frames) * math.ceil(height / side) * math.ceil(width / side)


def _mask(start: int, stop: int, tokens: int) -> Parts:
    places = torch.arange(tokens, device="cpu")[None]
    return [(places >= start) & (places < stop)]


def _text_picture_references(config: Any, arguments: Arguments) -> Parts | None:
    if "post_input" in arguments["transformer_options"].get("patches", {}):  # Such a patch may add tokens.
        return None
    latent, text = arguments["x"], arguments["context"].shape[1]
    side = 1 if latent.shape[1] == 128 else 2  # FLUX.2's latents are in patches already.
    stop = text + _patches(latent, side)
    return _mask(text, stop, stop + sum(_patches(reference, side) for reference in arguments["ref_latents"] or ()))


def _wan(config: Any, arguments: Arguments) -> Parts | None:
    """Where each frame has a timestep, the given frames are those with less noise."""
    named = {**arguments, **arguments["kwargs"]}
    if any(named.get(name) is not None for name in WAN_EXTRAS):
        return None
    timesteps = arguments["timestep"].reshape(len(arguments["x"]), -1)
    is_noisiest = timesteps == timesteps.amax(1, keepdim=True)
    return [is_noisiest.repeat_interleave(_patches(arguments["x"], 2) // timesteps.shape[1], 1)]


def _minimax_h3(config: Any, arguments: Arguments) -> Parts | None:
    """The video that is being made comes last."""
    if (packing := (arguments["minimax_payload"] or {}).get("layout")) is None:
        return None
    start, stop, _ = packing.segments[-1]
    return _mask(start, stop, packing.seq_len) if stop - start == _patches(arguments["x"][0], 2) else None


# By the name of ComfyUI's class. The layers are chosen in diffusers' model, so the patterns here match all.
LAYOUTS = {
    "Flux": Layout(".*", _text_picture_references),
    "QwenImageTransformer2DModel": Layout(".*", _text_picture_references),
    "WanModel": Layout(".*", _wan),
    "MiniMaxH3Model": Layout(".*", _minimax_h3),
}
