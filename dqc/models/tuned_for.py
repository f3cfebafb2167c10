"""Say when a tuned recipe is used otherwise than it was confirmed. A usage has the keys of a recipe's `tuned_for`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dqc.errors import warn_once
from dqc.models.pipeline_info import PipelineInfo

_ATTRIBUTE = "_dqc_tuned_for"
SIZES = ("height", "width", "num_frames")
# Beside the shift, the settings that people change, and that move the steps.
SCHEDULER_SETTINGS = (
    "use_dynamic_shifting",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "timestep_spacing",
    "algorithm_type",
    "solver_order",
    "stochastic_sampling",
)


def usage_of_call(
    pipeline: PipelineInfo, given: Mapping[str, Any], scheduler: Any, usual_size: Mapping[str, int]
) -> dict[str, Any]:
    """What is not known is left out. `usual_size` is the one that the pipeline takes when none is named."""
    arguments = {name: argument.default for name, argument in pipeline.arguments.items()} | dict(given)
    listed = [len(arguments[name]) for name in ("sigmas", "timesteps") if given.get(name) is not None]
    if given.get("image") is not None:  # The picture may decide.
        usual_size = {}
    usage = {name: arguments.get(name) or usual_size.get(name) for name in SIZES}
    usage["steps"] = listed[0] if listed else arguments.get("num_inference_steps")
    known: dict[str, Any] = {name: value for name, value in usage.items() if isinstance(value, int)}
    return known if scheduler is None else known | {"scheduler": _scheduler_text(scheduler)}


def usage_of_weights(loras: Sequence[Mapping[str, Any]], dtype: torch.dtype) -> dict[str, Any]:
    records = [{key: lora[key] for key in ("file", "sha256", "scale")} for lora in loras]
    return {"loras": records, "dtype": str(dtype).removeprefix("torch.")}


def departures(tuned_for: Mapping[str, Any], usage: Mapping[str, Any]) -> str:
    """Such as "steps 28, not 10", or nothing."""
    found = [
        f"{name} {tuned_for[name]}, not {value}"
        for name, value in usage.items()
        if name != "loras" and tuned_for.get(name) not in (None, value)
    ]
    expected = tuned_for.get("loras", ())
    if "loras" in usage and _identities(expected) != _identities(usage["loras"]):
        found.append(f"{_lora_text(expected)}, not {_lora_text(usage['loras'])}")
    return "; ".join(found)


def warn_of_departures(tuned_for: Mapping[str, Any], usage: Mapping[str, Any]) -> None:
    if found := departures(tuned_for, usage):
        warn_once(f"The recipe was tuned for {found}, so its budget may not hold. Run dqc compare, or tune again.")


def note_tuning(model: nn.Module, tuned_for: Mapping[str, Any] | None) -> None:
    setattr(model, _ATTRIBUTE, tuned_for)


def check_call(pipe: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    parts = (part for part in vars(pipe).values() if isinstance(part, nn.Module))
    if (model := next((part for part in parts if getattr(part, _ATTRIBUTE, None)), None)) is None:
        return
    pipeline = PipelineInfo.of(pipe)
    given = dict(zip(pipeline.arguments, args, strict=False)) | dict(kwargs)
    usage = usage_of_call(pipeline, given, getattr(pipe, "scheduler", None), _usual_size(pipe))
    warn_of_departures(getattr(model, _ATTRIBUTE), usage)


def shift_key(scheduler_class: Any) -> str | None:
    parameters = inspect.signature(scheduler_class.__init__).parameters
    return next((key for key in ("flow_shift", "shift") if key in parameters), None)


def _scheduler_text(scheduler: Any) -> str:
    """As --scheduler takes it."""
    config, defaults = scheduler.config, inspect.signature(type(scheduler).__init__).parameters
    changed = [key for key in SCHEDULER_SETTINGS if key in defaults and config.get(key) != defaults[key].default]
    settings = [f"{key}={config.get(key)}" for key in changed]
    key = shift_key(type(scheduler))
    is_shifted = key == "shift" or (key and config.get("use_flow_sigmas"))
    if is_shifted and not config.get("use_dynamic_shifting"):
        settings.insert(0, f"shift={getattr(scheduler, '_shift', config[key]):g}")  # `set_shift` leaves the config.
    return f"{type(scheduler).__name__}:{','.join(settings)}".rstrip(":")


def _usual_size(pipe: Any) -> dict[str, int]:
    latent_side = vars(pipe).get("default_sample_size")
    if latent_side is None and hasattr(unet := vars(pipe).get("unet"), "config"):
        latent_side = unet.config.get("sample_size")
    factor = vars(pipe).get("vae_scale_factor")
    if isinstance(latent_side, int) and isinstance(factor, int):
        return dict.fromkeys(("height", "width"), latent_side * factor)
    return {}


def _identities(loras: Sequence[Mapping[str, Any]]) -> list[tuple[str, float]]:
    return sorted((lora["sha256"], lora["scale"]) for lora in loras)


def _lora_text(loras: Sequence[Mapping[str, Any]]) -> str:
    names = (f"the LoRA {lora['file']} ({lora['sha256'][:8]}) at {lora['scale']:g}" for lora in loras)
    return " and ".join(names) or "no LoRA"
