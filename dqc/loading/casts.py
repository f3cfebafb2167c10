"""Let the components of one pipeline compute in different dtypes.

Wan's pipeline casts what it hands from one component to the next, but FLUX's and most others do not, and would crash.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from dqc.models.components import Kind, is_denoiser, kind_of, models_of

# A denoiser's arguments that come from the VAE or a text encoder. Timesteps and positions must keep their precision.
HANDED_OVER = ("hidden_states", "sample", "encoder_hidden_states", "pooled_projections")
VAE_ENTRANCES = ("encoder", "post_quant_conv", "decoder")


def cast_between_components(pipe: Any) -> None:
    for name, model in models_of(pipe).items():
        if is_denoiser(name, model):
            model.register_forward_pre_hook(_cast_for_denoiser, with_kwargs=True)
        elif kind_of(name, model) is Kind.AUTOENCODER:
            for part in VAE_ENTRANCES:
                if isinstance(entrance := getattr(model, part, None), nn.Module):
                    entrance.register_forward_pre_hook(_cast_for_vae)


def _cast_for_denoiser(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    dtype = model.dtype
    cast = {name: _cast(kwargs[name], dtype) for name in HANDED_OVER if name in kwargs}
    return _cast_first(args, dtype), kwargs | cast


def _cast_for_vae(part: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next((weight.dtype for weight in part.parameters() if weight.is_floating_point()), None)
    return _cast_first(args, dtype) if dtype else args


def _cast_first(args: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    return (_cast(args[0], dtype), *args[1:]) if args else args


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
