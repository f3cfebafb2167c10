"""Copy weights to a CUDA card on a second stream, while the first computes."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The host fills one while the card reads the other.
STAGING_BUFFERS = 2
# In bytes, so that a part of a buffer can be viewed in any dtype.
ALIGNMENT = 16


@dataclass(frozen=True)
class Transfer:
    tensors: list[Tensor]
    done: torch.cuda.Event

    def awaited(self, device: torch.device) -> list[Tensor]:
        """The computing stream waits, and the host does not."""
        torch.cuda.current_stream(device).wait_event(self.done)
        return self.tensors


class CopyLane:
    """Weights pass through two pinned buffers. Pinning them all could take twice their size, since torch rounds up."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Each with the end of the last copy out of it, the oldest first.
        self._buffers: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    @torch.inference_mode(False)  # Buffers that were made in it could not be filled outside it.
    @torch.no_grad()
    def send(self, sources: Sequence[Tensor]) -> Transfer:
        # The computing stream owns the targets, so it may free them at any time after its wait.
        targets = [torch.empty_like(source, device=self._device) for source in sources]
        buffer, staged, start = self._idle_buffer(staged_bytes(sources)), [], 0
        for source, target in zip(sources, targets, strict=True):
            part = buffer[start : start + source.nbytes].view(source.dtype)
            staged.append(part.as_strided(target.shape, target.stride()).copy_(source))
            start += staged_bytes([source])
        # Kernels that are still queued may use the memory that the targets were given.
        computing = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(computing)
        with torch.cuda.stream(self._stream):
            for target, part in zip(targets, staged, strict=True):
                target.copy_(part, non_blocking=True)
        done = self._stream.record_event()
        self._buffers.append((buffer, done))
        transfer = Transfer(targets, done)
        weakref.finalize(transfer, _free_when_done, computing, done, targets).atexit = False
        return transfer

    def _idle_buffer(self, nbytes: int) -> Tensor:
        if len(self._buffers) == STAGING_BUFFERS:
            buffer, last_copy = self._buffers.popleft()
            last_copy.synchronize()
            if buffer.nbytes >= nbytes:
                return buffer
        return torch.empty(max(nbytes, self._buffer_bytes), dtype=torch.uint8, device="cpu", pin_memory=True)


def _free_when_done(owner: torch.cuda.Stream, done: torch.cuda.Event, targets: list[Tensor]) -> None:
    """A transfer may be dropped on its way. Its memory must not be handed out while it is still being written."""
    owner.wait_event(done)
    del targets


def staged_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors)


def pinned_bytes(buffer_bytes: int) -> int:
    """Of host memory, for a lane. torch rounds each buffer up to a power of two."""
    return STAGING_BUFFERS << (buffer_bytes - 1).bit_length() if buffer_bytes else 0
