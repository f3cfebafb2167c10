"""Messages between two ranks, each with a time limit."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from dqc.backends.hardware import best_device

# Values in one message, so that the time limit means the same for a tensor of any size.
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


def send(peer: Peer, tensor: Tensor) -> None:
    for part in _parts(tensor):
        _wait(peer, distributed.isend(part.to(device_of(peer.group)), group=peer.group, group_dst=peer.rank))


def receive_into(peer: Peer, tensor: Tensor) -> None:
    for part in _parts(tensor):
        landing = part.to(device_of(peer.group))
        _wait(peer, distributed.irecv(landing, group=peer.group, group_src=peer.rank))
        part.copy_(landing)


def send_json(peer: Peer, value: object) -> None:
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    send(peer, torch.tensor([len(text)]))
    send(peer, text)


def receive_json(peer: Peer) -> Any:
    receive_into(peer, length := torch.zeros(1, dtype=torch.int64))
    receive_into(peer, text := torch.empty(int(length), dtype=torch.uint8))
    return json.loads(text.numpy().tobytes())


def _parts(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).view(torch.uint8).split(MESSAGE_BYTES) if tensor.numel() else ()


def _wait(peer: Peer, work: Any) -> None:
    if not work.wait(timedelta(seconds=peer.timeout)):
        raise TimeoutError(f"rank {peer.rank} did not answer")
