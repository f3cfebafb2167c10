"""Decode pictures, videos and sound that were made elsewhere. Each reader raises one of `PICTURE_ERRORS`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from dqc.generation.frames import Frame
from dqc.generation.pictures import upright_8_bit

PICTURES = (".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
SOUNDS = (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".opus")


def rgba_frames(path: Path, durations: dict[int, float]) -> Iterator[Frame]:
    """It notes each frame's milliseconds in `durations`. A sound file's cover is no frame."""
    if path.suffix.lower() in VIDEOS:
        yield from _video_frames(path, durations)
    elif path.suffix.lower() not in SOUNDS:
        with Image.open(path) as file:
            # A phone's JPEG carries a depth map or a gain map as a second picture.
            for index, frame in enumerate([file] if file.format == "MPO" else ImageSequence.Iterator(file)):
                pixels = np.array(upright_8_bit(frame).convert("RGBA"))
                durations[index] = float(frame.info.get("duration", 0))
                yield pixels


def sound_tracks(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    """The samples and the rate of each."""
    if path.suffix.lower() not in (*VIDEOS, *SOUNDS):
        return
    import av

    with _container(path) as container:
        count = len(container.streams.audio)
    for number in range(count):
        with _container(path) as container:
            resampler, pieces, rate = av.AudioResampler("fltp"), [], 0
            for piece in container.decode(audio=number):
                pieces += [converted.to_ndarray() for converted in resampler.resample(piece)]
                rate = piece.rate
        if pieces:
            yield np.hstack(pieces), rate


def _video_frames(path: Path, durations: dict[int, float]) -> Iterator[Frame]:
    with _container(path) as container:
        start = 0.0
        for index, frame in enumerate(container.decode(video=0) if container.streams.video else ()):
            before, start = start, 1000 * (frame.time or 0)
            if index:
                durations[index - 1] = start - before
            yield np.rot90(frame.to_ndarray(format="rgba"), frame.rotation // 90)


@contextmanager
def _container(path: Path) -> Iterator[Any]:
    import av

    try:
        # From an open file and with no protocol, so that a playlist under a video's name can fetch nothing.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
