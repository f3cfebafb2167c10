"""Get a model's weights from the quickest place that has them: a running peer, the cache, or the source."""

from __future__ import annotations

from typing import Any

import torch

from dqc.checkpoint.provenance import note_provenance
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.io.text import StrPath
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import load_into_memory, ready_to_stream
from dqc.models.groups import stored_models_of
from dqc.serving import replicas
from dqc.serving.weight_cache import WeightCache
from dqc.serving.wire import Peer


def load_from_anywhere(
    load_plan: LoadPlan,
    device: torch.device,
    pin: tuple[str, ...],
    peer: Peer | None,
    cache_url: StrPath | None,
    offload: Offload = Offload.NONE,
) -> Any:
    """The load_plan may be from headers alone. A hub model's denoiser is then downloaded only as the last resort."""
    if peer and offload != Offload.NONE:
        raise DqcError("A peer's weights arrive on the device, so they cannot be offloaded. Leave out one of the two.")
    cache = WeightCache(cache_url, load_plan) if cache_url is not None and load_plan.choices.selection else None
    result = peer and _from_peer(peer, load_plan, device, pin)
    if result is None and cache:
        result = _from_cache(cache, load_plan, device, pin, offload)
    if result is None:
        result = load_into_memory(load_plan, device, pin, offload=offload)
        if cache:
            cache.store({name: stored_models_of(result)[name] for name in load_plan.changed})
    replicas.note_origins(result, load_plan)
    return result


def _from_peer(peer: Peer, load_plan: LoadPlan, device: torch.device, pin: tuple[str, ...]) -> Any:
    if load_plan.choices.awaits_calibration:  # Only calibration can say what the plan is.
        load_plan = ready_to_stream(load_plan, device)
    with torch.inference_mode(False):
        return replicas.receive(load_plan, peer, device, pin)


def _from_cache(
    cache: WeightCache, load_plan: LoadPlan, device: torch.device, pin: tuple[str, ...], offload: Offload
) -> Any:
    with cache.fetched() as source:
        if source is None:
            return None
        result = load_into_memory(LoadPlan.of(source, None, load_plan.dtype), device, pin, offload=offload)
    note_provenance(stored_models_of(result), load_plan.provenance)
    return result
