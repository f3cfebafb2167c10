"""The dtype that each component computes in."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from dqc.checkpoint.layout import dtype_name, parse_dtype
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, suggest
from dqc.models.components import ALONE

DEFAULT = "default"
# One for all, or one for each component that is named and a DEFAULT for the others, as in diffusers.
Dtypes = torch.dtype | dict[str, torch.dtype]
DtypesLike = torch.dtype | str | Mapping[str, torch.dtype | str]


def parse_dtypes(given: DtypesLike) -> Dtypes:
    """Text is "bfloat16", or a list such as "bfloat16,vae=float32" or "default=bf16,vae=fp32"."""
    if isinstance(given, str) and "=" in given:
        pairs = [item.rpartition("=")[::2] for item in given.replace(" ", "").split(",") if item]
        if len(named := {name or DEFAULT: dtype for name, dtype in pairs}) < len(pairs):
            raise DqcError(f"{given} gives one component two dtypes. Write it like bfloat16,vae=float32.")
        given = named
    if not isinstance(given, Mapping):
        return parse_dtype(given)
    return {str(name): parse_dtype(dtype) for name, dtype in given.items()}


def dtypes_text(dtypes: Dtypes) -> str:
    """What `parse_dtypes` reads."""
    if isinstance(dtypes, torch.dtype):
        return dtype_name(dtypes)
    return ",".join(f"{name}={dtype_name(dtype)}" for name, dtype in dtypes.items())


def resolve_dtypes(asked: Dtypes | None, source: Source) -> Dtypes:
    """With a default, which is the denoiser's stored dtype unless one was asked for."""
    if not isinstance(asked, dict):
        return asked or source.dtype
    for name in asked.keys() - {DEFAULT, *source.models}:
        if ALONE in source.models:
            raise DqcError(f"The dtype names the component {name!r}, but this is one model. Give a single dtype.")
        raise DqcError(
            f"The dtype names {name!r}, and the pipeline has no such model.{suggest(name, source.models)} "
            f"It has: {', '.join(source.models)}."
        )
    dtypes = {DEFAULT: source.dtype} | asked
    return dtypes if len(set(dtypes.values())) > 1 else dtypes[DEFAULT]


def dtype_of(dtypes: Dtypes, component: str) -> torch.dtype:
    """`dtypes` must be resolved."""
    return dtypes if isinstance(dtypes, torch.dtype) else dtypes.get(component, dtypes[DEFAULT])
