"""A single file's parts: the denoiser, and in a bundle the VAE and the text encoders too."""

from __future__ import annotations

import re
from typing import NamedTuple

from dqc.checkpoint.foreign import comfy
from dqc.checkpoint.foreign.weights import Tensors

_PART = re.compile(
    r"(model\.diffusion_model|first_stage_model|(audio_)?vae|vocoder|text_encoder(_\d)?"
    r"|(cond_stage_model|conditioner\.embedders\.\d+|text_encoders\.\w+)\.(transformer|model))\."
)
# What training saved beside the weights: averaged copies, a VAE's loss, the noise schedule, and CLIP's temperature.
_TRAINING_STATE = re.compile(
    r"(.+\.)?model_ema\.|(first_stage_model\.)?loss\.|denoiser\.sigmas$|model_sampling\.sigmas$|(.+\.)?logit_scale$"
    r"|(betas|logvar|lvlb_weights|posterior_\w+|\w*alphas_cumprod\w*)$"
)


class Part(NamedTuple):
    # Empty for the tensors that have none of the known prefixes.
    prefix: str
    # By their names in the file, with ComfyUI's descriptions of their layers.
    tensors: Tensors

    @property
    def names(self) -> list[str]:
        return sorted(name for name in self.tensors if not comfy.is_description(name))


def parts_of(tensors: Tensors) -> list[Part]:
    """The largest first."""
    parts: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        if not comfy.is_description(name) and not _TRAINING_STATE.match(name):
            parts.setdefault(_prefix_of(name), {})[name] = tensor
    for name in filter(comfy.is_description, tensors):
        # A marker may lie outside the part that it speaks for.
        own = [parts[prefix]] if (prefix := _prefix_of(name)) in parts and prefix else parts.values()
        for part in own:
            part[name] = tensors[name]
    return sorted(map(Part._make, parts.items()), key=lambda part: -sum(t.numel for t in part.tensors.values()))


def _prefix_of(name: str) -> str:
    return match.group() if (match := _PART.match(name)) else ""
