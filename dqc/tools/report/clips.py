"""A video or a sound as an MP4 that browsers play. It is for people; the scores are of the output itself."""

from __future__ import annotations

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from dqc.generation.media import Media, Track

# Where neither the pipeline nor the file gives one.
USUAL_RATE = 16
# A small frame is enlarged without blurring, or the codec's artefacts would pass for the candidate's.
LEAST_SIDE, MOST_SIDE = 256, 960
VIDEO_OPTIONS = {"crf": "17", "preset": "veryfast", "threads": "2", "colorspace": "smpte170m"}
SOUND_RATE, SOUND_BITS = 48_000, 192_000


def mp4(media: Media) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        streams: list[tuple[Any, Iterator[Any]]] = []
        if media.sound:
            layout = "mono" if len(media.sound[0].samples) == 1 else "stereo"
            sound = container.add_stream("aac", SOUND_RATE, layout=layout, bit_rate=SOUND_BITS)
            streams.append((sound, _sound_frames(media.sound[0], layout)))
        if media.is_video:
            rate = Fraction(media.rate or USUAL_RATE).limit_denominator(1001)
            video = container.add_stream("libx264", rate, VIDEO_OPTIONS, pix_fmt="yuv420p")
            video.height, video.width = _size(*media.frames.shape[1:3])
            streams.append((video, _video_frames(media, video.width, video.height)))
        for stream, frames in streams:
            for frame in frames:
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return file.getvalue()


def _size(height: int, width: int) -> tuple[int, int]:
    """H.264 needs even sides."""
    scale = min(max(LEAST_SIDE // max(height, width), 1), MOST_SIDE / max(height, width))
    return 2 * max(round(height * scale / 2), 1), 2 * max(round(width * scale / 2), 1)


def _video_frames(media: Media, width: int, height: int) -> Iterator[Any]:
    import av

    interpolation = "POINT" if width > media.frames.shape[2] else "AREA"
    for index, pixels in enumerate(media.over_checkerboard().frames):
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(width, height, "yuv420p", interpolation=interpolation)
        frame.pts = index
        yield frame


def _sound_frames(track: Track, layout: str) -> Iterator[Any]:
    import av

    for start in range(0, track.samples.shape[1], track.rate):
        second = np.ascontiguousarray(track.samples[:2, start : start + track.rate].clip(-1, 1))
        frame = av.AudioFrame.from_ndarray(second, "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = track.rate, start, Fraction(1, track.rate)
        yield frame
