"""Messages between two ranks, each with a time limit, and none of which can end the process by failing.

By default NCCL's watchdog aborts the process after a timeout or a lost peer, and NCCL's first message blocks until the
other rank arrives, whatever the limit. So two ranks of an NCCL group meet over a Gloo link of their own, and leave it
for NCCL only if both have told the watchdog to let them live.
"""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed

from dqc.backends.hardware import best_device

logger = logging.getLogger(__name__)
WATCHDOG_VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# With these values, an error is only raised to the caller.
HARMLESS_WATCHDOG = ("0", "2")
# Bytes in one message, so that the time limit means the same for a tensor of any size.
MESSAGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Peer:
    """Another rank of a `torch.distributed` group. A timeout breaks the link, so give this a group of its own."""

    rank: int
    group: Any = None
    # Seconds to wait for each message.
    timeout: float = 30.0


def device_of(group: Any) -> torch.device:
    return (
        torch.device("cpu") if "gloo" in distributed.get_backend(group) else torch.empty(0, device=best_device()).device
    )


@dataclass(frozen=True)
class _Link:
    group: Any
    # The other end's rank in `group`.
    rank: int
    device: torch.device


# Group -> the peer's rank -> what `_meet` settled.
_MEETINGS: WeakKeyDictionary[Any, dict[int, _Link | None]] = WeakKeyDictionary()


def send(peer: Peer, tensor: Tensor) -> None:
    link = _link_to(peer)
    for part in _parts(tensor):
        _wait(peer, link.group.send([part.to(link.device)], link.rank, 0))


def receive_into(peer: Peer, tensor: Tensor) -> None:
    link = _link_to(peer)
    for part in _parts(tensor):
        landing = part.to(link.device)
        _wait(peer, link.group.recv([landing], link.rank, 0))
        part.copy_(landing)


def send_json(peer: Peer, value: object) -> None:
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    send(peer, torch.tensor([len(text)]))
    send(peer, text)


def receive_json(peer: Peer) -> Any:
    receive_into(peer, length := torch.zeros(1, dtype=torch.int64))
    receive_into(peer, text := torch.empty(int(length), dtype=torch.uint8))
    return json.loads(text.numpy().tobytes())


def _link_to(peer: Peer) -> _Link:
    group = peer.group or distributed.group.WORLD
    direct = _Link(group, peer.rank, device_of(group))
    if "gloo" in distributed.get_backend(group):
        return direct
    meeting = _MEETINGS.setdefault(group, {})
    if peer.rank not in meeting:
        meeting[peer.rank] = _meet(group, peer)
    return meeting[peer.rank] or direct


def _meet(group: Any, peer: Peer) -> _Link | None:
    """A Gloo link to the peer, or None if both ends can survive NCCL's errors."""
    ends, limit = sorted((group.rank(), peer.rank)), timedelta(seconds=peer.timeout)
    store = distributed.PrefixStore(f"dqc/link/{ends[0]}-{ends[1]}", group.get_group_store())
    pair = distributed.ProcessGroupGloo(store, ends.index(group.rank()), 2, limit)
    fatal_watchdogs = torch.tensor([int(os.environ.get(WATCHDOG_VARIABLE) not in HARMLESS_WATCHDOG)])
    _wait(peer, pair.allreduce([fatal_watchdogs]))  # type: ignore[attr-defined]
    if not fatal_watchdogs:
        return None
    logger.warning(
        "Weights travel over Gloo, because a timeout under NCCL would end the process. For NCCL's speed, start both "
        "ranks with %s=2.",
        WATCHDOG_VARIABLE,
    )
    return _Link(pair, ends.index(peer.rank), torch.device("cpu"))


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).view(torch.uint8).split(MESSAGE_BYTES) if tensor.numel() else ()


def _wait(peer: Peer, work: Any) -> None:
    if not work.wait(timedelta(seconds=peer.timeout)):
        raise TimeoutError(f"rank {peer.rank} did not answer")
