"""`--vram`: run what `dqc fit` recommends."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from dqc.checkpoint.layout import dtype_name
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.io.text import StrPath
from dqc.io.words import Offload
from dqc.loading.dtypes import dtype_of, parse_dtypes, resolve_dtypes
from dqc.models.components import main_component
from dqc.planning.recipe import Recipe
from dqc.tools.fit.cards import Card
from dqc.tools.fit.run import fit
from dqc.tools.runs.options import LoadingOptions

logger = logging.getLogger(__name__)


def card_of(vram: str, device: torch.device) -> Card:
    """The device's own formats and this machine's RAM, with that much memory."""
    vram_bytes = Card.of(vram, None).vram_bytes
    return Card.here(device, vram_bytes) if device.type == "cuda" else Card(vram_bytes=vram_bytes)


def fitted(
    model: StrPath, source: Source, card: Card, device: torch.device, sampling: Sampling, loading: LoadingOptions
) -> tuple[Recipe, LoadingOptions]:
    """The recipe, and `loading` with the dtype and the offloading that go with it."""
    dtype = None
    if loading.dtype is not None:
        dtype = dtype_of(resolve_dtypes(parse_dtypes(loading.dtype), source), main_component(source.kinds))
    arguments = {**sampling.arguments, **sampling.samples[0].arguments}
    result = fit(model, card, arguments, dtype, loading.hub_options())
    if not (best := result.options[0]).fits:
        raise DqcError(f"{result.shortfall()} `dqc fit` lists what each setting takes.")
    offload = best.offload
    if device.type == "cpu":
        logger.warning("The device is the CPU, so --vram chooses the recipe, and nothing is offloaded.")
        offload = Offload.NONE
    if loading.dtype is None and result.dtype != dtype_name(source.dtype):  # Else a checkpoint keeps each component's.
        loading = replace(loading, dtype=result.dtype)
    return Recipe.of(best.recipe), replace(loading, offload=offload)
