"""What a single file holds: a denoiser, in a bundle the VAE and the text encoders too, and flags.

A flag is a tensor whose mere presence changes how a model must be run. Each is honoured or refused.
"""

from __future__ import annotations

import inspect
import re
from typing import Any, NamedTuple

from dqc.checkpoint.foreign import comfy
from dqc.checkpoint.foreign.weights import Tensors
from dqc.errors import DqcError

_PART = re.compile(
    r"(model\.diffusion_model|first_stage_model|(audio_)?vae|vocoder|text_encoder(_\d)?"
    r"|(cond_stage_model|conditioner\.embedders\.\d+|text_encoders\.\w+)\.(transformer|model))\."
)
# What training saved beside the weights: averaged copies, a VAE's loss, the noise schedule, CLIP's unused head.
_TRAINING_STATE = re.compile(
    r"(.+\.)?model_ema\.|(first_stage_model\.)?loss\.|denoiser\.sigmas$|model_sampling\.sigmas$|(.+\.)?logit_scale$"
    r"|embedding_manager\.|cond_stage_model\.text_projection$"
    r"|(betas|logvar|lvlb_weights|posterior_\w+|\w*alphas_cumprod\w*)$"
)
# Flag -> what it turns on in the denoiser's config. As in ComfyUI, a model with no such setting ignores it.
MODEL_FLAGS = {"__index_timestep_zero__": "zero_cond_t"}
SCHEDULER_FLAGS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
    # Playground v2.5 and CosXL. Only EDM schedulers have a sigma_data.
    "edm_mean": {"sigma_data": 0.5},
    "edm_std": {"sigma_data": 0.5},
    "edm_vpred.sigma_max": {"prediction_type": "v_prediction", "sigma_data": 1.0},
    "edm_vpred.sigma_min": {"prediction_type": "v_prediction", "sigma_data": 1.0},
}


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


def split_flags(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The flags by their bare names, and the other tensors."""
    flags, others = {}, {}
    for name, tensor in tensors.items():
        if flag := next((flag for flag in (*MODEL_FLAGS, *SCHEDULER_FLAGS) if f".{name}".endswith(f".{flag}")), None):
            flags[flag] = tensor
        elif tensor.numel or comfy.is_description(name):
            others[name] = tensor
        else:
            raise DqcError(
                f"{tensor.path} holds the flag {name}, which may change how the model must be run, and which dqc does "
                "not know. If it changes nothing, save the file without that tensor."
            )
    return flags, others


def model_settings(flags: Tensors, model_class: Any) -> dict[str, Any]:
    known = inspect.signature(model_class.__init__).parameters
    return {setting: True for flag, setting in MODEL_FLAGS.items() if flag in flags and setting in known}


def scheduler_settings(flags: Tensors) -> dict[str, dict[str, Any]]:
    """For each flag, what it asks of the scheduler."""
    settings = {flag: dict(own) for flag, own in SCHEDULER_FLAGS.items() if flag in flags}
    for flag, own in settings.items():
        if flag.startswith("edm_vpred."):
            if flags[flag].numel != 1:
                raise DqcError(f"{flag} in {flags[flag].path} is not one number. Download the file again.")
            own[flag.removeprefix("edm_vpred.")] = float(flags[flag].whole())
    return settings
