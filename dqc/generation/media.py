"""One output, whole: its frames with their transparency and timing, and its sound."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dqc.errors import DqcError
from dqc.generation.frames import Frame, Frames, colours_and_alpha, frames_in_a_part, frames_of
from dqc.generation.media_files import rgba_frames, sound_tracks
from dqc.generation.pictures import PICTURE_ERRORS

SOUND_OUTPUTS = ("audio", "audios")
CHECKER_SIDE = 4
# A track that never moves by more than this is silent: 80 dB below full scale.
SILENT_RANGE = 2e-4


@dataclass(frozen=True, eq=False)
class Track:
    # [channels, samples], from -1 to 1.
    samples: NDArray[np.float32]
    # Samples a second.
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples.shape[1] / self.rate

    @property
    def is_silent(self) -> bool:
        return not self.samples.size or bool(np.ptp(self.samples, axis=1).max() <= SILENT_RANGE)


@dataclass(frozen=True, eq=False)
class Media:
    # There are none if it is only sound.
    frames: Frames
    # None if all is opaque.
    alpha: Frames | None = None
    # False for a batch of pictures.
    is_video: bool = False
    # Of the frames, in milliseconds, as far as they are known.
    durations: tuple[float, ...] = ()
    sound: tuple[Track, ...] = ()
    # False if there was NaN or Inf on the way. Such values are 0 in `frames` and `sound`.
    finite: bool = True

    @classmethod
    def of_outputs(cls, outputs: Mapping[str, Any], pipeline: str, rate: float | None, sound_rate: int | None) -> Media:
        """`outputs` are as `PipelineInfo.outputs` gives them."""
        made = {name: values for name, values in outputs.items() if values is not None}
        waves = [_array(made.pop(name)) for name in SOUND_OUTPUTS if name in made]
        if waves and not sound_rate:
            raise DqcError(f"{pipeline} makes sound, but no component gives its rate. Save clips, and compare folders.")
        pixels = _array(next(iter(made.values()), ()))
        if waves and pixels.ndim < 4:
            pixels = np.empty((0, 1, 1, 3))
        if pixels.ndim not in (4, 5) or pixels.shape[-1] not in (1, 3, 4):
            raise DqcError(
                f"{pipeline} returned an array of shape {pixels.shape}, which is neither pictures, video nor sound."
            )

        def frames() -> Iterator[np.ndarray]:
            return (pixels[index] for index in np.ndindex(pixels.shape[:-3]))

        is_video = pixels.ndim == 5 and pixels.shape[1] > 1
        colours, alpha = colours_and_alpha(lambda: map(_in_8_bits, frames()))
        durations = (1000 / rate,) * len(colours) if is_video and rate else ()
        finite = all(map(_is_finite, frames())) and all(map(_is_finite, waves))
        return cls(colours, alpha, is_video, durations, tuple(_track(wave, sound_rate or 0) for wave in waves), finite)

    @classmethod
    def read(cls, path: Path) -> Media:
        durations: dict[int, float] = {}
        try:
            colours, alpha = colours_and_alpha(partial(rgba_frames, path, durations))
            tracks = list(sound_tracks(path))
            if not len(colours) and not tracks:
                raise ValueError("it has no frames and no sound")
        except PICTURE_ERRORS as error:
            raise DqcError(f"Cannot read {path} ({error}). Save it again, or remove it.") from error
        is_video, finite = len(colours) > 1, all(_is_finite(wave) for wave, _ in tracks)
        sound = tuple(_track(*track) for track in tracks)
        return cls(colours, alpha, is_video, tuple(durations.values()) if is_video else (), sound, finite)

    @classmethod
    def from_parts(cls, read: Callable[[int], bytes]) -> Media:
        """`read` gives each of `parts` by its place. A long clip's are read only as its frames are used."""
        head = np.load(io.BytesIO(read(0)))
        shape, (is_video, finite, has_alpha) = tuple(head["shape"].tolist()), head["flags"].tolist()
        part_count, first_alpha = int(head["part_count"]), 1 + int(head["part_count"])

        def stored(first: int, frame_shape: tuple[int, ...]) -> Iterator[Frame]:
            for place in range(first, first + part_count):
                yield from np.frombuffer(read(place), np.uint8).reshape(-1, *frame_shape)

        return cls(
            frames_of(shape, partial(stored, 1, shape[1:])),
            frames_of(shape[:3], partial(stored, first_alpha, shape[1:3])) if has_alpha else None,
            is_video,
            tuple(head["durations"].tolist()),
            tuple(Track(head[f"arr_{place}"], int(rate)) for place, rate in enumerate(head["sound_rates"])),
            finite,
        )

    def parts(self) -> Iterator[bytes]:
        """All but the pixels, then the colours and then the alpha, a few frames at a time."""
        length = frames_in_a_part(self.frames.shape)
        part_count = -(-len(self.frames) // length)
        head: dict[str, Any] = {
            "shape": self.frames.shape,
            "part_count": part_count,
            "durations": self.durations,
            "sound_rates": [track.rate for track in self.sound],
            "flags": [self.is_video, self.finite, self.alpha is not None],
        }
        np.savez(file := io.BytesIO(), *(track.samples for track in self.sound), **head)
        yield file.getvalue()
        for frames in [iter(self.frames)] + ([] if self.alpha is None else [iter(self.alpha)]):
            for _ in range(part_count):
                yield b"".join(frame.tobytes() for frame in islice(frames, length))

    @property
    def rate(self) -> float | None:
        """Frames a second, on average."""
        return 1000 * len(self.durations) / sum(self.durations) if any(self.durations) else None

    def alpha_frames(self) -> Iterator[Frame]:
        if self.alpha is not None:
            return iter(self.alpha)
        return iter([np.full(self.frames.shape[1:3], 255, np.uint8)] * len(self.frames))

    def over_checkerboard(self) -> Media:
        """There a change of transparency shows, whatever the colour, and a colour that nobody sees does not."""
        if self.alpha is None:
            return self
        squares = (np.indices(self.alpha.shape[1:]) // CHECKER_SIDE).sum(axis=0)
        board = (255 * (squares % 2)[..., None]).astype(np.float32)

        def blended() -> Iterator[Frame]:
            for colours, levels in zip(self.frames, self.alpha_frames(), strict=True):
                opacity = levels[..., None] / np.float32(255)
                yield (colours * opacity + board * (1 - opacity)).round().astype(np.uint8)

        return replace(self, frames=frames_of(self.frames.shape, blended))


def _array(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple) and len(values) == 1:  # Stacking would copy the whole clip.
        return _array(values[0])[None]
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).cpu().numpy()
    return np.asarray(values)


def _is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


def _in_8_bits(frame: np.ndarray) -> Frame:
    if frame.dtype == np.uint8:
        return frame
    return (np.nan_to_num(frame.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)


def _track(wave: np.ndarray, rate: int) -> Track:
    if wave.dtype.kind == "i":
        wave = wave / -np.iinfo(wave.dtype).min
    if not _is_finite(wave):
        wave = np.nan_to_num(wave, posinf=0, neginf=0)
    return Track(wave.astype(np.float32, copy=False).reshape(-1, wave.shape[-1]), rate)
