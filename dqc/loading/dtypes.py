"""The dtype that each component computes in."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from dqc.checkpoint.layout import COMPUTE_DTYPES, DTYPES_KEY, dtype_name, parse_dtype
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import is_quantized_by_dqc
from dqc.errors import DqcError, suggest
from dqc.models.classes import CONFIG_KEY
from dqc.models.components import ALONE

DEFAULT = "default"
# From this format on, a checkpoint fixes the dtypes of its unquantized components too.
FIRST_VERSION_WITH_DTYPES = 3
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
    """What was asked for; else what a checkpoint was written for; else the denoiser's stored dtype."""
    if isinstance(asked, torch.dtype):
        return asked
    asked = asked or {}
    for name in asked.keys() - {DEFAULT, *source.models}:
        if ALONE in source.models:
            raise DqcError(f"The dtype names the component {name!r}, but this is one model. Give a single dtype.")
        raise DqcError(
            f"The dtype names {name!r}, and the pipeline has no such model.{suggest(name, source.models)} "
            f"It has: {', '.join(source.models)}."
        )
    written = {name: dtype for name, dtype in _written_for(source).items() if dtype != source.dtype}
    dtypes = dict(asked) if DEFAULT in asked else {DEFAULT: source.dtype} | written | asked
    return dtypes if len(set(dtypes.values())) > 1 else dtypes[DEFAULT]


def dtype_of(dtypes: Dtypes, component: str) -> torch.dtype:
    """`dtypes` must be resolved."""
    return dtypes if isinstance(dtypes, torch.dtype) else dtypes.get(component, dtypes[DEFAULT])


def _written_for(source: Source) -> dict[str, torch.dtype]:
    """Of the components whose dtype a dqc checkpoint fixes."""
    quantized = {name: stored for name, stored in source.models.items() if is_quantized_by_dqc(stored.config)}
    recorded = (source.pipeline_index or {}).get(DTYPES_KEY)
    if recorded is None:
        # `save_pretrained` writes no record, but stores each component as it computed.
        versions = (
            stored.config[CONFIG_KEY]["format_version"]
            for stored in quantized.values()
            if stored.origin.parent == source.location.folder
        )
        fixed = source.models if max(versions, default=0) >= FIRST_VERSION_WITH_DTYPES else quantized
        return {name: stored.dtype for name, stored in fixed.items()}
    if not isinstance(recorded, dict) or not all(dtype in list(COMPUTE_DTYPES) for dtype in recorded.values()):
        raise DqcError(f"The {DTYPES_KEY} in the index of {source.location.name} is damaged. Copy it again.")
    dtypes = {name: COMPUTE_DTYPES[dtype] for name, dtype in recorded.items() if name in source.models}
    return dtypes | {name: stored.dtype for name, stored in quantized.items()}
