"""A pipeline's models, and what each is for."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import Any

from torch import nn

from dqc.errors import DqcError

# The component name of a model that stands alone.
ALONE = ""
# Of a denoiser's `forward`. Würstchen calls the time `r`.
TIME_ARGUMENT = re.compile(r"t|r|.*time.*")
# They take timesteps or claim to take tokens, and are neither denoisers nor text encoders.
HELPER_NAMES = re.compile(r".*(controlnet|image_encoder|safety_checker).*")


class Kind(StrEnum):
    DENOISER = "denoiser"
    TEXT_ENCODER = "text encoder"
    AUTOENCODER = "autoencoder"
    OTHER = "other"


# For a class that says nothing, such as one of the user's own.
USUAL_NAMES = {
    Kind.DENOISER: re.compile(r"(transformer|unet)(_\d+|_ref)?|.+_transformer|prior"),
    Kind.TEXT_ENCODER: re.compile(r"text_encoder.*"),
    Kind.AUTOENCODER: re.compile(r"vae|vqvae|vqgan"),
}


def models_of(pipe_or_module: Any) -> dict[str, nn.Module]:
    if isinstance(pipe_or_module, nn.Module):
        return {ALONE: pipe_or_module}
    if not isinstance(components := getattr(pipe_or_module, "components", None), dict):
        raise DqcError(
            f"Expected a diffusers pipeline or a torch module, not {type(pipe_or_module).__name__}. "
            "To open a folder or a hub id, call dqc.load."
        )
    return {name: model for name, model in components.items() if isinstance(model, nn.Module)}


def denoisers_of(pipe_or_module: Any) -> dict[str, nn.Module]:
    return {name: model for name, model in models_of(pipe_or_module).items() if is_denoiser(name, model)}


def kinds_of(models: Mapping[str, nn.Module | type]) -> dict[str, Kind]:
    return {name: kind_of(name, model) for name, model in models.items()}


def named(kinds: Mapping[str, Kind], kind: Kind) -> list[str]:
    return [name for name in kinds if kinds[name] is kind]


def main_component(kinds: Mapping[str, Kind]) -> str:
    """The first denoiser, or else the first model."""
    return (named(kinds, Kind.DENOISER) or list(kinds))[0]


def is_denoiser(component: str, model: nn.Module | type) -> bool:
    return kind_of(component, model) is Kind.DENOISER


def is_autoencoder(component: str, model: nn.Module) -> bool:
    """Even if it stands alone."""
    return kind_of(component or "model", model) is Kind.AUTOENCODER


def kind_of(component: str, model: nn.Module | type) -> Kind:
    """A model that stands alone is what a recipe is aimed at, so it counts as the denoiser."""
    if component == ALONE:
        return Kind.DENOISER
    if HELPER_NAMES.fullmatch(component):
        return Kind.OTHER
    model_class = model if isinstance(model, type) else type(getattr(model, "_orig_mod", model))
    return _kind_of_class(model_class) or kind_by_name(component)


def kind_by_name(component: str) -> Kind:
    return next((kind for kind, names in USUAL_NAMES.items() if names.fullmatch(component)), Kind.OTHER)


def qualified(component: str, name: str) -> str:
    return f"{component}.{name}" if component else name


@cache
def _kind_of_class(model_class: Any) -> Kind | None:
    def is_from(*packages: str) -> bool:
        return any(base.__module__.startswith(packages) for base in model_class.__mro__)

    if is_from("diffusers.models.autoencoders."):
        return Kind.AUTOENCODER
    if is_from("transformers."):
        return Kind.TEXT_ENCODER if getattr(model_class, "main_input_name", None) == "input_ids" else None
    if is_from("diffusers.models.controlnets.") and "UNet" not in model_class.__name__:
        return Kind.OTHER
    arguments = inspect.signature(getattr(model_class, "forward", nn.Module.forward)).parameters
    unmasks_tokens = is_from("diffusers.models.unets.") and "input_ids" in arguments  # aMUSEd, which takes no time.
    return Kind.DENOISER if unmasks_tokens or any(map(TIME_ARGUMENT.fullmatch, arguments)) else None
