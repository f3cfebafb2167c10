"""One output, whole: its frames with their transparency and timing, and its sound."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence
from torch import Tensor

from dqc.errors import DqcError
from dqc.generation.pictures import PICTURE_ERRORS, upright_8_bit

PICTURES = (".png", ".apng", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
CHECKER_SIDE = 4
# [frames, height, width, 3]. A picture is one frame.
Frames = NDArray[np.uint8]


@dataclass(frozen=True)
class Track:
    # [channels, samples], from -1 to 1.
    samples: NDArray[np.float32]
    # Samples a second. 0 if the pipeline does not say.
    rate: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Track) and self.rate == other.rate and np.array_equal(self.samples, other.samples)


@dataclass(frozen=True, eq=False)
class Media:
    frames: Frames
    # [frames, height, width]. None if all is opaque.
    alpha: NDArray[np.uint8] | None = None
    # False for a batch of pictures.
    is_video: bool = False
    # Of the frames, in milliseconds, as far as they are known.
    durations: tuple[float, ...] = ()
    sound: tuple[Track, ...] = ()
    # False if there was NaN or Inf on the way. Such pixels are black in `frames`.
    finite: bool = True

    @classmethod
    def of_outputs(cls, outputs: Mapping[str, Any], pipeline: str, rate: float | None, sound_rate: int) -> Media:
        """`outputs` are as `PipelineInfo.outputs` gives them."""
        pixels = _array(next(iter(outputs.values()), ()))
        if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
            raise DqcError(
                f"{pipeline} returned an array of shape {pixels.shape}, which is neither pictures nor video."
            )
        is_video, finite = pixels.ndim == 5 and pixels.shape[1] > 1, bool(np.isfinite(pixels).all())
        frames = pixels.reshape(-1, *pixels.shape[-3:])
        if frames.dtype != np.uint8:
            frames = (np.nan_to_num(frames.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
        durations = (1000 / rate,) * len(frames) if is_video and rate else ()
        sound = []
        if outputs.get("audio") is not None:
            samples = _array(outputs["audio"]).astype(np.float32)
            sound.append(Track(samples.reshape(-1, samples.shape[-1]), sound_rate))
        return cls(*_colours_and_alpha(frames), is_video, durations, tuple(sound), finite)

    @classmethod
    def read(cls, path: Path) -> Media:
        try:
            frames, durations, sound = _read_video(path) if path.suffix.lower() in VIDEOS else _read_picture(path)
            return cls(*_colours_and_alpha(np.stack(frames)), len(frames) > 1, tuple(durations), tuple(sound))
        except PICTURE_ERRORS as error:
            raise DqcError(f"Cannot read {path} ({error}). Save it again, or remove it.") from error

    @classmethod
    def from_bytes(cls, content: bytes) -> Media:
        stored = np.load(io.BytesIO(content))
        sound = (Track(stored[f"arr_{place}"], int(rate)) for place, rate in enumerate(stored["sound_rates"]))
        is_video, finite = stored["flags"].tolist()
        durations = tuple(stored["durations"].tolist())
        return cls(stored["frames"], stored.get("alpha"), is_video, durations, tuple(sound), finite)

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {
            "frames": self.frames,
            "durations": self.durations,
            "sound_rates": [track.rate for track in self.sound],
            "flags": [self.is_video, self.finite],
        }
        if self.alpha is not None:
            arrays["alpha"] = self.alpha
        np.savez(file := io.BytesIO(), *(track.samples for track in self.sound), **arrays)
        return file.getvalue()

    @property
    def rate(self) -> float | None:
        """Frames a second, on average."""
        return 1000 * len(self.durations) / sum(self.durations) if any(self.durations) else None

    def over_checkerboard(self) -> Media:
        """There a change of transparency shows, whatever the colour."""
        if self.alpha is None:
            return self
        squares = (np.indices(self.alpha.shape[1:]) // CHECKER_SIDE).sum(axis=0)
        board, frames = 255 * (squares % 2)[..., None], np.empty_like(self.frames)
        for index, levels in enumerate(self.alpha):
            alpha = levels[..., None] / 255
            frames[index] = (self.frames[index] * alpha + board * (1 - alpha)).round()
        return replace(self, frames=frames)


# A file's RGBA frames, their durations, and its tracks.
_Content = tuple[Sequence[np.ndarray], Sequence[float], Sequence[Track]]


def _array(values: Any) -> np.ndarray:
    return values.float().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def _colours_and_alpha(frames: Frames) -> tuple[Frames, NDArray[np.uint8] | None]:
    colours = np.broadcast_to(frames[..., :3], (*frames.shape[:3], 3)).copy()
    is_opaque = frames.shape[-1] < 4 or (frames[..., 3] == 255).all()
    return colours, None if is_opaque else frames[..., 3].copy()


def _read_picture(path: Path) -> _Content:
    frames, durations = [], []
    with Image.open(path) as file:
        # A phone's JPEG carries a depth map or a gain map as a second picture.
        for frame in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
            frames.append(np.array(upright_8_bit(frame).convert("RGBA")))
            durations.append(float(frame.info.get("duration", 0)))
    return frames, durations if len(frames) > 1 else [], []


def _read_video(path: Path) -> _Content:
    import av

    frames, starts = [], []
    try:
        # From an open file and with no protocol, so that a playlist under a video's name can fetch nothing.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            pieces: dict[int, list[Any]] = {stream.index: [] for stream in container.streams.audio}
            for packet in container.demux(*container.streams.video[:1], *container.streams.audio):
                for frame in packet.decode():
                    if isinstance(frame, av.VideoFrame):
                        frames.append(np.rot90(frame.to_ndarray(format="rgba"), frame.rotation // 90))
                        starts.append(1000 * (frame.time or 0))
                    else:
                        pieces[packet.stream.index].append(frame)
            sound = [Track(np.hstack(list(_floats(track))), track[0].rate) for track in pieces.values() if track]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    if not frames:
        raise ValueError("it has no frames")
    return frames, [after - before for before, after in pairwise(starts)], sound


def _floats(pieces: list[Any]) -> Iterator[np.ndarray]:
    import av

    resampler = av.AudioResampler("fltp")
    for piece in (*pieces, None):  # None flushes it.
        yield from (converted.to_ndarray() for converted in resampler.resample(piece))
