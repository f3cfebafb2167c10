"""Find the pictures and videos in a folder, and read them whole: every frame, with its transparency and duration."""

from __future__ import annotations

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from dqc.errors import DqcError
from dqc.generation.pictures import PICTURE_ERRORS, upright_8_bit
from dqc.tools.metrics.pixels import Frames

PICTURES = (".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
CHECKER_SIDE = 4


@dataclass(frozen=True)
class Media:
    frames: Frames
    # In milliseconds. Empty for a still picture.
    durations: list[float]
    # A checksum of the sound, if there is any.
    sound: str | None = None


def is_media(path: Path) -> bool:
    return path.suffix.lower() in (*PICTURES, *VIDEOS)


def files_by_name(folder: Path) -> dict[str, Path]:
    """Every file, also in linked folders, under a name that is the same whichever system wrote it."""
    listing: dict[str, Path] = {}
    for path in _walk(folder, frozenset()):
        raw = os.fsencode(path.relative_to(folder).as_posix())
        # An archive from Windows leaves its own encoding in names.
        name = text if (text := raw.decode(errors="ignore")).encode() == raw else raw.decode("cp1252", "replace")
        if (other := listing.setdefault(unicodedata.normalize("NFC", name), path)) != path:
            raise DqcError(f"{other!r} and {path!r} are two spellings of one name. Remove one.")
    return listing


def read_media(path: Path) -> Media:
    try:
        return _video(path) if path.suffix.lower() in VIDEOS else _picture(path)
    except PICTURE_ERRORS as error:
        raise DqcError(f"Cannot read {path} ({error}). Save it again, or remove it.") from error


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if folder.is_dir() and folder.resolve() not in above:
        for path in sorted(folder.iterdir()):
            yield from _walk(path, above | {folder.resolve()}) if path.is_dir() else [path]


def _picture(path: Path) -> Media:
    frames, durations = [], []
    with Image.open(path) as file:
        # A phone's JPEG carries a depth map or a gain map as a second picture.
        for frame in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
            frames.append(_opaque(np.array(upright_8_bit(frame).convert("RGBA"))))
            durations.append(float(frame.info.get("duration", 0)))
    return Media(np.stack(frames), durations if len(frames) > 1 else [])


def _video(path: Path) -> Media:
    import av

    frames, starts, sound = [], [], hashlib.sha256()
    try:
        # From an open file and with no protocol, so that a playlist under a video's name can fetch nothing.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            has_sound = bool(container.streams.audio)
            for frame in container.decode(*container.streams.video[:1], *container.streams.audio):
                if isinstance(frame, av.VideoFrame):
                    frames.append(_opaque(np.rot90(frame.to_ndarray(format="rgba"), frame.rotation // 90)))
                    starts.append(1000 * (frame.time or 0))
                elif isinstance(frame, av.AudioFrame):
                    sound.update(frame.to_ndarray().tobytes())
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    if not frames:
        raise ValueError("it has no frames")
    return Media(np.stack(frames), [b - a for a, b in pairwise(starts)], sound.hexdigest() if has_sound else None)


def _opaque(rgba: np.ndarray) -> np.ndarray:
    """Over a checkerboard, where a change of transparency shows whatever the colour."""
    if (rgba[..., 3] == 255).all():
        return rgba[..., :3]
    squares = (np.indices(rgba.shape[:2]) // CHECKER_SIDE).sum(axis=0)
    alpha, board = rgba[..., 3:] / 255, 255 * (squares % 2)[..., None]
    return (rgba[..., :3] * alpha + board * (1 - alpha)).round().astype(np.uint8)
