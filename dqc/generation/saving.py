"""Encode an output as a file, with a note in its metadata."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from dqc.generation.frames import Frame
from dqc.generation.media import Media, Track

# Where neither the pipeline nor the file gives one.
USUAL_RATE = 16
# FFmpeg converts with this matrix, and a player would assume another for a large frame.
H264_OPTIONS = {"crf": "17", "colorspace": "smpte170m"}
AAC_RATE, AAC_BITS = 48_000, 192_000
PNG_KEY = "dqc"
# EXIF data must fit one of a JPEG's segments.
MAX_JPEG_NOTE = 65_000


class Medium(StrEnum):
    PICTURE = "a picture"
    CLIP = "a clip"
    SOUND = "sound"

    @classmethod
    def of(cls, media: Media) -> Medium:
        if media.is_video:
            return cls.CLIP
        return cls.PICTURE if len(media.frames) else cls.SOUND


class FileFormat(NamedTuple):
    medium: Medium
    # Pillow's or FFmpeg's name for it.
    name: str
    keeps_alpha: bool = False
    sound_codec: str | None = None

    def holds(self, medium: Medium, has_alpha: bool) -> bool:
        return medium is self.medium and (self.keeps_alpha or not has_alpha)


FORMATS = {
    ".png": FileFormat(Medium.PICTURE, "PNG", keeps_alpha=True),
    ".webp": FileFormat(Medium.PICTURE, "WEBP", keeps_alpha=True),
    ".jpg": FileFormat(Medium.PICTURE, "JPEG"),
    ".jpeg": FileFormat(Medium.PICTURE, "JPEG"),
    ".mp4": FileFormat(Medium.CLIP, "mp4", sound_codec="aac"),
    ".mkv": FileFormat(Medium.CLIP, "matroska", keeps_alpha=True, sound_codec="pcm_f32le"),
    ".wav": FileFormat(Medium.SOUND, "wav", sound_codec="pcm_f32le"),
    ".flac": FileFormat(Medium.SOUND, "flac", sound_codec="flac"),
}


def suffixes_for(medium: Medium, has_alpha: bool) -> list[str]:
    """The usual one first."""
    return [suffix for suffix, file_format in FORMATS.items() if file_format.holds(medium, has_alpha)]


def save(media: Media, path: Path, note: str) -> None:
    """`media` is one picture, clip or sound, which the suffix's format holds. `note` is ASCII."""
    file_format = FORMATS[path.suffix.lower()]
    if file_format.medium is Medium.PICTURE:
        _save_picture(next(_pixels(media)), path, file_format, note)
    else:
        _save_streams(media, path, file_format, note)


def _pixels(media: Media) -> Iterator[Frame]:
    if media.alpha is None:
        return iter(media.frames)
    return map(np.dstack, zip(media.frames, media.alpha, strict=True))


def _save_picture(pixels: Frame, path: Path, file_format: FileFormat, note: str) -> None:
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.ImageDescription] = note
    text.add_text(PNG_KEY, note)
    options: dict[str, dict[str, Any]] = {
        "PNG": {"pnginfo": text},
        "WEBP": {"exif": exif, "lossless": True, "exact": True},
        "JPEG": {"exif": exif, "quality": 95, "subsampling": "4:4:4"},
    }
    Image.fromarray(pixels).save(path, file_format.name, **options[file_format.name])


def _save_streams(media: Media, path: Path, file_format: FileFormat, note: str) -> None:
    import av

    # An open file, since FFmpeg would read a name with a colon as a URL.
    with path.open("wb") as file, av.open(file, "w", format=file_format.name) as container:
        container.metadata["comment"] = note
        streams = [_video_stream(container, media, is_lossless=file_format.keeps_alpha)] if media.is_video else []
        streams += [sound_stream(container, track, file_format.sound_codec or "") for track in media.sound]
        encode(container, streams)


Stream = tuple[Any, Iterator[Any]]


def encode(container: Any, streams: list[Stream]) -> None:
    for stream, frames in streams:
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def frame_rate(media: Media) -> Fraction:
    return Fraction(media.rate or USUAL_RATE).limit_denominator(1001)


def _video_stream(container: Any, media: Media, is_lossless: bool) -> Stream:
    import av

    height, width = media.frames.shape[1:3]
    if is_lossless:
        stream = container.add_stream("ffv1", frame_rate(media), pix_fmt="bgr0" if media.alpha is None else "bgra")
    else:
        # Every player takes halved colour, which needs even sides.
        sampling = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream = container.add_stream("libx264", frame_rate(media), H264_OPTIONS, pix_fmt=sampling)
    stream.height, stream.width = height, width

    def frames() -> Iterator[Any]:
        for index, pixels in enumerate(_pixels(media)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if media.alpha is None else "rgba")
            frame.pts = index
            yield frame

    return stream, frames()


def sound_stream(container: Any, track: Track, codec: str) -> Stream:
    import av

    layout = {1: "mono", 2: "stereo"}.get(channels := len(track.samples), f"{channels}c")
    if codec == "aac":
        stream = container.add_stream(codec, AAC_RATE, layout=layout, bit_rate=AAC_BITS)
    else:
        stream = container.add_stream(codec, track.rate, layout=layout)

    def frames() -> Iterator[Any]:
        for start in range(0, track.samples.shape[1], track.rate):
            second = np.ascontiguousarray(track.samples[:, start : start + track.rate].clip(-1, 1))
            frame = av.AudioFrame.from_ndarray(second, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = track.rate, start, Fraction(1, track.rate)
            yield frame

    return stream, frames()
