"""What a report shows of one pair: the files in its folder, and the card that its page makes of them."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dqc.generation.media import Media
from dqc.tools.metrics.scores import PairScore
from dqc.tools.report import clips, pictures
from dqc.tools.report.schema import SampleReport

INPUT_SIDE, INPUT_THUMBNAIL = 512, 192
# Path -> content.
Files = dict[str, bytes]


def files_of(stem: str, media: Media, frame: int = 0) -> Files:
    files = {}
    if len(media.frames):
        files[f"{stem}.png"] = pictures.encode(media, frame)
    if media.sound:
        files[f"{stem}-sound.png"] = pictures.spectrogram(media.sound[0])
    if media.sound or media.is_video:
        files[f"{stem}.mp4"] = clips.mp4(media)
    return files


def input_files(index: int, inputs: Sequence[Image.Image]) -> Files:
    """Only their pixels, since a photograph's tags may say where it was taken."""
    files = {}
    for number, picture in enumerate(inputs, 1):
        small = Image.fromarray(np.asarray(picture.convert("RGBA" if picture.has_transparency_data else "RGB")))
        small.thumbnail((INPUT_SIDE, INPUT_SIDE))
        files[f"{pictures.stem_of(0, 'inputs', index)}-input{number}.png"] = pictures.png(small)
    return files


def exhibit(
    score: PairScore, stems: tuple[str, str], pair: tuple[Media, Media], prompt: str | None, seed: int | None
) -> tuple[SampleReport, Files]:
    """The reference comes first in `stems` and `pair`. Its own files are those of its pair with itself."""
    (reference_stem, stem), (reference, output) = stems, pair
    files = files_of(stem, output, score.worst_frame)
    still = ".png" if len(output.frames) else "-sound.png"
    sample = SampleReport(
        prompt=prompt, seed=seed, image=stem + still, reference_image=reference_stem + still, **dict(score)
    )
    if output.is_video and stem != reference_stem:
        sample.reference_image = f"{stem}-reference.png"
        files[sample.reference_image] = pictures.encode(reference, score.worst_frame)
    if output.is_video or (output.sound and reference.sound):
        sample.reference_clip, sample.clip = f"{reference_stem}.mp4", f"{stem}.mp4"
    if output.sound and reference.sound:
        sample.reference_spectrogram, sample.spectrogram = f"{reference_stem}-sound.png", f"{stem}-sound.png"
    return sample, files


@dataclass(frozen=True)
class Card:
    """Its lists hold data URIs: the reference's, the candidate's and, but for clips, their difference."""

    sample: SampleReport
    size: tuple[int, int]
    views: list[str]
    spectrograms: list[str]
    clips: list[str]
    inputs: list[str]

    @classmethod
    def of(cls, sample: SampleReport, read: Callable[[str], bytes], side: int, clip_bytes: float) -> Card:
        """Clips are left out if they are larger than `clip_bytes`."""

        def opened(*paths: str | None, frame: int = 0) -> Iterator[Image.Image]:
            return (pictures.read_frame(read(path), frame) for path in paths if path)

        a, b = opened(sample.reference_image, sample.image, frame=sample.worst_frame)
        views = [] if sample.image == sample.spectrogram else pictures.views(a, b, side)
        sounds = list(opened(sample.reference_spectrogram, sample.spectrogram))
        movies = [read(path) for path in (sample.reference_clip, sample.clip) if path and clip_bytes > 0]
        if sum(map(len, movies)) > clip_bytes:
            movies = []
        return cls(
            sample,
            a.size,
            views,
            pictures.views(sounds[0], sounds[1], side) if sounds else [],
            ["data:video/mp4;base64," + base64.b64encode(movie).decode() for movie in movies],
            [pictures.data_uri(picture, INPUT_THUMBNAIL) for picture in opened(*sample.inputs)],
        )
