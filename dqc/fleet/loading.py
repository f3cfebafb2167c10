"""Get a model's weights from the quickest place that has them: a running peer, the cache, or the source."""

from __future__ import annotations

from typing import Any

import torch

from dqc import structure
from dqc.calibration import calibrated
from dqc.checkpoint.blueprint import Blueprint
from dqc.checkpoint.load import load_blueprint
from dqc.files import StrPath
from dqc.fleet import replicas
from dqc.fleet.cache import WeightCache
from dqc.fleet.wire import Peer


def load_from_anywhere(
    blueprint: Blueprint, device: torch.device, pin: tuple[str, ...], peer: Peer | None, cache_url: StrPath | None
) -> Any:
    """The blueprint may be from headers alone. A hub model's denoiser is then downloaded only as the last resort."""
    cache = WeightCache(cache_url, blueprint) if cache_url is not None and blueprint.selection else None
    result = peer and _from_peer(peer, blueprint, device, pin)
    if result is None and cache:
        result = _from_cache(cache, blueprint, device, pin)
    if result is None:
        result = load_blueprint(calibrated(blueprint.downloaded(), device), device, pin)
        if cache:
            cache.store({name: structure.models_of(result)[name] for name in blueprint.streams})
    replicas.note_origins(result, blueprint)
    return result


def _from_peer(peer: Peer, blueprint: Blueprint, device: torch.device, pin: tuple[str, ...]) -> Any:
    if blueprint.awaits_calibration:  # Only calibration can say what the plan is.
        blueprint = calibrated(blueprint.downloaded(), device)
    with torch.inference_mode(False):
        return replicas.receive(blueprint, peer, device, pin)


def _from_cache(cache: WeightCache, blueprint: Blueprint, device: torch.device, pin: tuple[str, ...]) -> Any:
    with cache.fetched() as source:
        if source is None:
            return None
        return load_blueprint(Blueprint.draw(source, None, blueprint.dtype), device, pin)
