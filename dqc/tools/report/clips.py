"""A video or a sound as an MP4 that browsers play. It is for people; the scores are of the output itself."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dqc.generation.media import Media
from dqc.generation.saving import H264_OPTIONS, Stream, encode, frame_rate, sound_stream

# A small frame is enlarged without blurring, or the codec's artefacts would pass for the candidate's.
LEAST_SIDE, MOST_SIDE = 256, 960
VIDEO_OPTIONS = H264_OPTIONS | {"preset": "veryfast", "threads": "2"}


def mp4(media: Media) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        streams: list[Stream] = []
        for track in media.sound[:1]:
            streams.append(sound_stream(container, replace(track, samples=track.samples[:2]), "aac"))
        if media.is_video:
            video = container.add_stream("libx264", frame_rate(media), VIDEO_OPTIONS, pix_fmt="yuv420p")
            video.height, video.width = _size(*media.frames.shape[1:3])
            streams.append((video, _video_frames(media, video.width, video.height)))
        encode(container, streams)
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
