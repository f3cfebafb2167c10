"""The report's pictures: lossless files on disk, and smaller copies inside the page."""

from __future__ import annotations

import base64
import io
import re
from itertools import islice
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from dqc.generation.media import Media, Track

IMAGES = "images"
FRAME_MILLISECONDS = 125
# The difference map is at its brightest at this many levels, in every pair, so that maps can be compared.
DIFFERENCE_RANGE = 64
# Small pictures are shown enlarged, where a lossy copy's artefacts would pass for the candidate's.
LOSSLESS_SIDE = 128
SPECTROGRAM_SIZE, SPECTROGRAM_DB = (512, 128), 100


def stem_of(number: int, name: str, index: int, run: str = "eager") -> str:
    """Only the number tells models apart: a name may hold anything, and prompts stay out of file names."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[-40:]
    return f"{IMAGES}/{number}-{label}/{index:05}{'' if run == 'eager' else f'-{run}'}"


def encode(media: Media, frame: int = 0) -> bytes:
    """A PNG with its alpha: that frame of a video, or all of a batch as an animation."""
    pixels = zip(media.frames, media.alpha_frames(), strict=True)
    chosen = islice(pixels, frame, frame + 1) if media.is_video else pixels
    first, *rest = (Image.fromarray(pair[0] if media.alpha is None else np.dstack(pair)) for pair in chosen)
    return png(first, save_all=bool(rest), append_images=rest, duration=FRAME_MILLISECONDS)


def png(picture: Image.Image, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", compress_level=3, **options)
    return file.getvalue()


def spectrogram(track: Track) -> bytes:
    """A PNG of all channels' power. The palette's indices are the levels, so two can be subtracted."""
    from dqc.tools.metrics.acoustics import log_mel_pieces

    power = np.mean([10 ** (np.hstack(list(log_mel_pieces(row, track.rate))) / 10) for row in track.samples], axis=0)
    levels = (255 * (1 + 10 * np.log10(power[::-1]) / SPECTROGRAM_DB)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(levels).resize(SPECTROGRAM_SIZE, Image.Resampling.BOX)
    picture.putpalette(colormaps["viridis"](np.arange(256), bytes=True)[:, :3].tobytes())
    return png(picture)


def read_frame(content: bytes, index: int = 0) -> Image.Image:
    with Image.open(io.BytesIO(content)) as file:
        # Pillow merges equal neighbours into one longer frame, so count time rather than frames.
        elapsed = 0.0
        for position in range(getattr(file, "n_frames", 1)):
            file.seek(position)
            elapsed += file.info.get("duration", 0)
            if elapsed > (index + 0.5) * FRAME_MILLISECONDS:
                break
        return file.copy()


def views(reference: Image.Image, candidate: Image.Image, side: int) -> list[str]:
    """The two and their difference, as data URIs."""
    pair = _opaque(reference), _opaque(candidate)
    return [data_uri(picture, side) for picture in (*pair, _difference_map(*pair))]


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode != "RGBA":
        return picture
    pixels = np.asarray(picture)[None]
    return Image.fromarray(Media(pixels[..., :3], pixels[..., 3]).over_checkerboard().frames[0])


def _difference_map(reference: Image.Image, candidate: Image.Image) -> Image.Image:
    levels = np.atleast_3d(np.abs(np.asarray(reference, dtype=np.int16) - np.asarray(candidate))).max(axis=-1)
    return Image.fromarray(colormaps["magma"](np.sqrt(levels / DIFFERENCE_RANGE), bytes=True)[..., :3])


def data_uri(picture: Image.Image, side: int) -> str:
    small = _opaque(picture).convert("RGB")
    small.thumbnail((side, side))
    file = io.BytesIO()
    small.save(file, "WEBP", lossless=max(picture.size) <= LOSSLESS_SIDE, quality=85, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
