"""The report's pictures: lossless files on disk, and smaller copies inside the page."""

from __future__ import annotations

import base64
import io
import re
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from dqc.generation.media import Frames

IMAGES = "images"
FRAME_MILLISECONDS = 125
# The difference map is at its brightest at this many levels, in every pair, so that maps can be compared.
DIFFERENCE_RANGE = 64
# Small pictures are shown enlarged, where a lossy copy's artefacts would pass for the candidate's.
LOSSLESS_SIDE = 128


def picture_path(number: int, name: str, index: int, run: str = "eager") -> str:
    """Only the number tells models apart: a name may hold anything, and prompts stay out of file names."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[-40:]
    return f"{IMAGES}/{number}-{label}/{index:05}{'' if run == 'eager' else f'-{run}'}.png"


def encode(frames: Frames) -> bytes:
    """A PNG, animated for video."""
    first, *rest = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(file, "PNG", compress_level=3, save_all=bool(rest), append_images=rest, duration=FRAME_MILLISECONDS)
    return file.getvalue()


def read_frame(path: Path, index: int) -> Image.Image:
    with Image.open(path) as file:
        # Pillow merges equal neighbours into one longer frame, so count time rather than frames.
        elapsed = 0.0
        for position in range(getattr(file, "n_frames", 1)):
            file.seek(position)
            elapsed += file.info.get("duration", 0)
            if elapsed > (index + 0.5) * FRAME_MILLISECONDS:
                break
        return file.convert("RGB")


def views(reference: Image.Image, candidate: Image.Image, side: int) -> list[str]:
    """The two and their difference, as data URIs."""
    return [_data_uri(picture, side) for picture in (reference, candidate, _difference_map(reference, candidate))]


def _difference_map(reference: Image.Image, candidate: Image.Image) -> Image.Image:
    levels = np.abs(np.asarray(reference, dtype=np.int16) - np.asarray(candidate)).max(axis=-1)
    return Image.fromarray(colormaps["magma"](np.sqrt(levels / DIFFERENCE_RANGE), bytes=True)[..., :3])


def _data_uri(picture: Image.Image, side: int) -> str:
    small = picture.copy()
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "WEBP", lossless=max(picture.size) <= LOSSLESS_SIDE, quality=85, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
