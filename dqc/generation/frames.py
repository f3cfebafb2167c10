"""Frames that are read one at a time, so that memory does not grow with a clip's length."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Frame = NDArray[np.uint8]
# Gives the frames from the start, each time that it is called.
FrameReader = Callable[[], Iterator[Frame]]
# Frames are held in memory up to this size, and stored in parts of it.
HELD_BYTES = 4_000_000


@dataclass(frozen=True, eq=False)
class Reel:
    """Stands in for an array. Iterating reads one frame at a time, and so does a whole number as the index."""

    shape: tuple[int, ...]
    read: FrameReader

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Frame]:
        return self.read()

    def __getitem__(self, index: Any) -> Frame:
        if isinstance(index, int):
            return next(islice(self, range(len(self))[index], None))
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Frame:
        return np.stack(list(self))


# [frames, height, width, 3], or [frames, height, width] for alpha. A picture is one frame.
Frames = NDArray[np.uint8] | Reel


def frames_of(shape: tuple[int, ...], read: FrameReader) -> Frames:
    if shape[0] > frames_in_a_part(shape):
        return Reel(shape, read)
    return np.array(list(read()), np.uint8).reshape(shape)


def frames_in_a_part(shape: tuple[int, ...]) -> int:
    return max(HELD_BYTES // max(math.prod(shape[1:]), 1), 1)


def colours_and_alpha(read: FrameReader) -> tuple[Frames, Frames | None]:
    """Of frames with 1, 3 or 4 channels. There is no alpha if all is opaque."""
    held, count, size, is_opaque = [], 0, (0, 0), True
    for count, frame in enumerate(read(), 1):
        if count > 1 and frame.shape[:2] != size:
            raise ValueError("its frames differ in size")
        size = frame.shape[0], frame.shape[1]
        is_opaque = is_opaque and (frame.shape[-1] < 4 or frame[..., 3].min() == 255)
        if count <= frames_in_a_part((count, *frame.shape)):
            held.append(frame)
    again = read if len(held) < count else held.__iter__

    def colours() -> Iterator[Frame]:
        return (np.broadcast_to(frame[..., :3], (*size, 3)).copy() for frame in again())

    def alpha() -> Iterator[Frame]:
        return (frame[..., 3] for frame in again())

    return frames_of((count, *size, 3), colours), None if is_opaque else frames_of((count, *size), alpha)
