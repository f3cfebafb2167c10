"""What two ranks say to each other. Each case prints a JSON line on each rank."""

import json
import logging
import os
import sys
import time
from unittest.mock import patch

import pytest
import torch
from torch import distributed

import dqc
from dqc.checkpoint.provenance import record_of
from dqc.loading.stream import Stream
from dqc.serving import wire
from tests.support import folding
from tests.support.models import flux, run_flux

FOLDER, OTHER, FOLDABLE = sys.argv[1:]
NEW = {name: tensor * 1.1 for name, tensor in flux().state_dict().items()}
RECIPE = "nvfp4"


def is_like(model, updated, folder=FOLDER, recipe=RECIPE):
    expected = dqc.load(folder, recipe)
    if updated:
        dqc.update_weights(expected, NEW)
    return torch.equal(run_flux(model), run_flux(expected))


def broadcast(rank, group):
    model = dqc.load(FOLDER, RECIPE) if rank else None
    results = dqc.update_weights(model, None if rank else NEW, group=group)
    return [result.updated for result in results] == [0, len(NEW)] and (not rank or is_like(model, True))


def broadcast_to_a_misfit(rank, group):
    model = flux(dual=1) if rank else dqc.load(FOLDER, RECIPE)
    try:
        dqc.update_weights(model, None if rank else NEW, group=group)
    except dqc.DqcError as error:
        return "Rank 1: The model has no tensor" in str(error) and (bool(rank) or is_like(model, False))
    return False


def running():
    model = dqc.load(FOLDER, RECIPE)
    dqc.update_weights(model, NEW)
    return model


def replica(rank, group):
    if rank == 0:
        return dqc.send_weights(running(), dqc.Peer(1, group))
    pieces, Stream.pieces = Stream.pieces, None
    model = dqc.load(FOLDER, RECIPE, peer=dqc.Peer(0, group))
    Stream.pieces = pieces
    return is_like(model, True) and record_of(model).is_updated


def folded_replica(rank, group):
    """The second rank fits no basis. Then both refuse a new time embedder, and take other weights."""
    expected, state = dqc.load(FOLDABLE, "int8"), folding.foldable("MiniMax-H3").state_dict()
    if rank == 0:
        dqc.send_weights(model := dqc.load(FOLDABLE, "int8"), dqc.Peer(1, group))
    else:
        with patch("dqc.loading.folding.fit_fold", None):
            model = dqc.load(FOLDABLE, "int8", peer=dqc.Peer(0, group))
    changed = {name: values * 1.1 for name, values in state.items()}
    with pytest.raises(dqc.DqcError, match=r"No rank was changed.*folded"):
        dqc.update_weights(model, None if rank else changed, group=group)
    is_right = torch.equal(folding.run("MiniMax-H3", model), folding.run("MiniMax-H3", expected))
    changed |= {name: values for name, values in state.items() if "time_embedder" in name}
    dqc.update_weights(model, None if rank else changed, group=group)
    dqc.update_weights(expected, changed)
    return is_right and torch.equal(folding.run("MiniMax-H3", model), folding.run("MiniMax-H3", expected))


def another_plan(rank, group, folder=FOLDER, recipe="mxfp4"):
    if rank == 0:
        return not dqc.send_weights(dqc.load(FOLDER, RECIPE), dqc.Peer(1, group))
    return is_like(dqc.load(folder, recipe, peer=dqc.Peer(0, group)), False, folder, recipe)


def other_weights(rank, group):
    return another_plan(rank, group, OTHER, RECIPE)


def silence(rank, group):
    return rank == 0 or is_like(dqc.load(FOLDER, RECIPE, peer=dqc.Peer(0, group, timeout=0.5)), False)


def cut_off(rank, group):
    if rank == 1:
        return is_like(dqc.load(FOLDER, RECIPE, peer=dqc.Peer(0, group, timeout=3)), False)
    send, sent = wire.send, []

    def stalling(peer, tensor):
        sent.append(tensor)
        time.sleep(4 * (len(sent) == 20))
        send(peer, tensor)

    wire.send = stalling
    return not dqc.send_weights(dqc.load(FOLDER, RECIPE), dqc.Peer(1, group, timeout=3)) and len(sent) >= 20


class Nccl:
    """A Gloo group that passes for NCCL, and notes the messages that NCCL would have carried."""

    def __init__(self, group):
        self.group, self.messages = group, 0

    def __getattr__(self, name):
        self.messages += name in ("send", "recv")
        return getattr(self.group, name)


def under_nccl(case, rank, group, watchdogs=("3", "3")):
    """Whether the case went right, and how many messages went by NCCL."""
    nccl, environment = Nccl(group), {wire.WATCHDOG_VARIABLE: watchdogs[rank]}
    with patch.object(distributed, "get_backend", lambda group: "nccl"), patch.dict(os.environ, environment):
        return case(rank, nccl), nccl.messages


def nccl_silence(rank, group):
    return under_nccl(silence, rank, group, ("2", "2")) == (True, 0)


def nccl_with_one_fatal_watchdog(rank, group):
    return under_nccl(replica, rank, group, ("3", "2")) == (True, 0)


def nccl_with_harmless_watchdogs(rank, group):
    is_right, messages = under_nccl(replica, rank, group, ("2", "0"))
    return is_right and messages > len(NEW)


class Warnings(logging.Handler):
    def emit(self, record):
        warnings.append(record.getMessage())


logging.getLogger("dqc").addHandler(Warnings())
distributed.init_process_group("gloo")
with torch.no_grad():
    cases = broadcast, broadcast_to_a_misfit, replica, folded_replica, another_plan, other_weights, silence, cut_off
    for case in (*cases, nccl_silence, nccl_with_one_fatal_watchdog, nccl_with_harmless_watchdogs):
        warnings = []
        is_right = case(distributed.get_rank(), distributed.new_group())
        sys.stdout.write(json.dumps([case.__name__, distributed.get_rank(), is_right, " ".join(warnings)]) + "\n")
        sys.stdout.flush()
        distributed.barrier()
