"""Hand a running model's finished weights to a rank that is starting."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import distributed, nn

from dqc.checkpoint.configs import mark_quantized
from dqc.checkpoint.fingerprint import sampled_key
from dqc.checkpoint.layout import disk_tensors
from dqc.checkpoint.provenance import ModelRecord, record_of, set_record
from dqc.errors import DqcError, RunError, first_line
from dqc.io import progress
from dqc.io.keys import entry_version, key_of
from dqc.layers import quant_layers
from dqc.loading.folding import Folding
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import allocate, load_into_memory
from dqc.models.components import is_denoiser
from dqc.models.groups import stored_models_of
from dqc.models.request import Request
from dqc.planning import convert
from dqc.rewrites.fold.installing import fold_of
from dqc.rewrites.fold.record import Fold
from dqc.serving import wire
from dqc.serving.wire import Peer

logger = logging.getLogger(__name__)
# The attribute in which `dqc.load` leaves the key of the files that a model came from. Updates keep it.
ORIGIN = "_dqc_origin"


def send_weights(pipe_or_module: Any, peer: Peer) -> bool:
    """Serve one `dqc.load(..., peer=...)` on the rank `peer`. Return False, with a warning, if that fell through."""
    _require_group()
    models = stored_models_of(pipe_or_module)
    for component, model in models.items():
        if is_denoiser(component, model) or quant_layers(model):
            convert.require_not_offloaded(component, model, "Send from a replica that is not.")
    try:
        wanted = wire.receive_json(peer)
        if isinstance(wanted, list):  # It asks for these models' folds first.
            folds = {name: fold_of(models[name]) for name in wanted if name in models}
            wire.send_json(peer, {name: fold.model_dump() for name, fold in folds.items() if fold})
            wanted = wire.receive_json(peer)
        mismatch = next(filter(None, (_mismatch(name, models.get(name), *keys) for name, keys in wanted.items())), None)
        wire.send_json(peer, mismatch)
        with Request():  # Updates wait, so that all the tensors are one model's.
            records = {name: record_of(models[name]) for name in wanted if name in models}
            updated = {name: asdict(record) for name, record in records.items() if record and record.is_updated}
            wire.send_json(peer, updated)
            if not mismatch:
                for name in wanted:
                    _send_model(models[name], peer)
    except (RuntimeError, TimeoutError) as error:
        mismatch = first_line(error)
    if mismatch:
        logger.warning("No weights went to rank %d: %s", peer.rank, mismatch)
    return not mismatch


def receive(load_plan: LoadPlan, peer: Peer, device: torch.device, pin: tuple[str, ...]) -> Any:
    """The loaded pipeline or model, or None, with a warning. After None, the files give the same model."""
    _require_group()
    updated: dict[str, Any] = {}
    try:
        load_plan = _with_peers_folds(load_plan, peer)
        models = {name: stream.model for name, stream in load_plan.streams.items()}
        wire.send_json(peer, {name: (_plan_key(model), _origin(load_plan, name)) for name, model in models.items()})
        mismatch = wire.receive_json(peer)
        updated = wire.receive_json(peer)
        if not mismatch:
            for name, model in models.items():
                _receive_model(name, model, peer, device)
    except (RuntimeError, TimeoutError) as error:
        mismatch = first_line(error)
    if mismatch and updated:
        raise RunError(
            f"Rank {peer.rank} has updated weights, which the files do not hold, and gave none: {mismatch}. "
            "Start both ranks alike and try again, or leave peer= out to load the files' weights."
        )
    if mismatch:
        logger.warning("Rank %d gave no weights, so they are loaded from disk: %s", peer.rank, mismatch)
        return None
    for model in models.values():
        convert.choose_backends(model, pin, device)
        mark_quantized(model)
    result = load_into_memory(load_plan, device, pin, received=models)
    for name, record in updated.items():
        set_record(models[name], ModelRecord(**record))
    return result


def _with_peers_folds(load_plan: LoadPlan, peer: Peer) -> LoadPlan:
    """Fitting them here would need the source's weights."""
    if not (drafts := load_plan.choices.drafts):
        return load_plan
    wire.send_json(peer, list(drafts))
    folds = {name: Fold.model_validate(fold) for name, fold in wire.receive_json(peer).items()}
    foldings = {name: Folding(fold) for name, fold in folds.items() if drafts[name].specs.keys() >= set(fold.layers)}
    return replace(load_plan, choices=load_plan.choices.with_foldings(foldings))


def note_origins(pipe_or_module: Any, load_plan: LoadPlan) -> None:
    for name in load_plan.changed:
        setattr(stored_models_of(pipe_or_module)[name], ORIGIN, _origin(load_plan, name))


def _origin(load_plan: LoadPlan, component: str) -> str:
    return sampled_key(load_plan.source, component, load_plan.lora)


def _send_model(model: nn.Module, peer: Peer) -> None:
    for _, tensor in sorted(disk_tensors(model).items()):
        wire.send(peer, tensor)


def _receive_model(name: str, model: nn.Module, peer: Peer, device: torch.device) -> None:
    allocate(model, device)
    tensors = sorted(disk_tensors(model).items())
    with progress.task(f"Receiving {name}", sum(tensor.nbytes for _, tensor in tensors)) as advance:
        for _, tensor in tensors:
            wire.receive_into(peer, tensor)
            advance(tensor.nbytes)


def _plan_key(model: nn.Module) -> str:
    tensors = {name: (tensor.shape, tensor.dtype) for name, tensor in disk_tensors(model).items()}
    return key_of(
        entry_version("weights"), tensors, {name: layer.spec.key for name, layer in quant_layers(model).items()}
    )


def _mismatch(name: str, model: nn.Module | None, plan_key: str, origin: str) -> str | None:
    if model is None or _plan_key(model) != plan_key:
        return (
            f"the two have different plans for {name or 'the model'}, or versions of dqc that quantize it differently"
        )
    if getattr(model, ORIGIN, origin) != origin:
        return f"the two load {name or 'the model'} from different weights"
    return None


def _require_group() -> None:
    if not distributed.is_initialized():
        raise DqcError("A peer is a rank of a process group. Call torch.distributed.init_process_group first.")
