"""`--vram`: run what `dqc fit` recommends."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from dqc.backends import hardware
from dqc.checkpoint.layout import dtype_name
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.sampling import Sampling
from dqc.io.sizes import format_bytes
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
    """The device's own formats, in that much memory."""
    capability = hardware.cuda_capability(device) if device.type == "cuda" else None
    return Card.of(vram, None).model_copy(update={"capability": capability})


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
        raise DqcError(
            f"Nothing fits in {format_bytes(card.vram_bytes)}: the least is {format_bytes(best.peak_bytes)}. Lower "
            "--height and --width, or the frames. `dqc fit` lists what each setting takes."
        )
    offload = best.offload
    if device.type == "cpu":
        logger.warning("The device is the CPU, so --vram chooses the recipe, and nothing is offloaded.")
        offload = Offload.NONE
    if loading.dtype is None and result.dtype != dtype_name(source.dtype):  # Else a checkpoint keeps each component's.
        loading = replace(loading, dtype=result.dtype)
    return Recipe.of(best.recipe), replace(loading, offload=offload)
