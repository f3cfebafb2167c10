"""The files of one run: their names, which are checked before any weight is loaded, and writing them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.media import Media
from dqc.generation.sampling import Sample, Sampling
from dqc.generation.saving import FORMATS, MAX_JPEG_NOTE, Medium, save, suffixes_for
from dqc.io.publish import only_with_force, only_writer, publish_files
from dqc.models.pipeline_info import SOUND_MAKERS, SOUND_RATES

logger = logging.getLogger(__name__)

# It leaves room for a number, and for the hidden name that a file is built under.
MAX_NAME_BYTES = 200
# Only a pipeline that makes clips takes one of these.
CLIP_ARGUMENT = re.compile(r"num_frames|video_length|(.+_)?video")


@dataclass(frozen=True)
class Outputs:
    out: Path
    force: bool

    def __post_init__(self) -> None:
        if len(os.fsencode(self.out.name)) > MAX_NAME_BYTES:
            raise DqcError(f"The output's name is past the limit of {MAX_NAME_BYTES} bytes. Shorten it.")
        if self.out.suffix.lower() not in FORMATS or os.path.isdir(self.out):
            raise DqcError(f"{self.out} is no name for an output. Name a file that ends in {', '.join(FORMATS)}.")

    def path_of(self, sample: Sample, sampling: Sampling) -> Path:
        if (total := len(sampling.samples)) == 1:
            return self.out
        return self.out.with_stem(f"{self.out.stem}-{sample.index + 1:0{len(str(total))}}")

    def check(self, source: Source, sampling: Sampling) -> None:
        medium, has_alpha = _expected_medium(source, sampling), sampling.picture_mode == "RGBA"
        if self.out.suffix.lower() not in (suffixes := suffixes_for(medium, has_alpha and medium is not Medium.SOUND)):
            raise DqcError(
                f"{sampling.pipeline.name} makes {_described(medium, has_alpha)}, which a {self.out.suffix} file "
                f"cannot hold. End the name in {' or '.join(suffixes)}."
            )
        for path in (self.path_of(sample, sampling) for sample in sampling.samples):
            if os.path.isdir(path):
                raise DqcError(f"{path} is a folder. Choose another name.")
            only_with_force(path, self.force)()

    def make_folder(self) -> None:
        with only_writer(self.out):  # Its lock shows that files can be made there.
            pass

    def check_note(self, note: str) -> None:
        if FORMATS[self.out.suffix.lower()].name == "JPEG" and len(note) > MAX_JPEG_NOTE:
            raise DqcError("The prompt and the settings are too long for a JPEG's metadata. Write a .png file.")

    def write(self, media: Media, path: Path, note: str) -> Iterator[Path]:
        """What only the result shows may call for more files, or another format. The work is not lost over a name."""
        for number, part in enumerate(_parts(media), 1):
            medium, has_alpha = Medium.of(part), part.alpha is not None
            target = path if number == 1 else path.with_stem(f"{path.stem}.{number}")
            if not FORMATS[path.suffix.lower()].holds(medium, has_alpha):
                target = target.with_suffix(suffixes_for(medium, has_alpha)[0])
                logger.warning("%s cannot hold %s, so it is a %s.", path, _described(medium, has_alpha), target.suffix)
            may_replace = self.force and target.suffix == path.suffix
            target = target if may_replace else _free_name(target)
            with publish_files(target, only_with_force(target, may_replace)) as staging:
                save(part, staging.folder / target.name, note)
            yield target


def _expected_medium(source: Source, sampling: Sampling) -> Medium:
    arguments = sampling.pipeline.arguments
    if any(map(CLIP_ARGUMENT.fullmatch, arguments)):
        return Medium.PICTURE if sampling.arguments.get("num_frames") == 1 else Medium.CLIP
    configs = (source.models[name].config for name in SOUND_MAKERS if name in source.models)
    return Medium.SOUND if any(config.get(key) for config in configs for key in SOUND_RATES) else Medium.PICTURE


def _described(medium: Medium, has_alpha: bool) -> str:
    return f"{medium} with transparency" if has_alpha else medium


def _parts(media: Media) -> Iterator[Media]:
    """A clip holds all. Pictures, such as the layers of one, get a file each, and so does sound beside them."""
    if media.is_video:
        yield media
        return
    for frame, alpha in zip(media.frames, media.alpha_frames(), strict=True):
        yield Media(frame[None], None if media.alpha is None else alpha[None])
    for track in media.sound:
        yield replace(media, frames=media.frames[:0], alpha=None, sound=(track,))


def _free_name(path: Path) -> Path:
    names = (path if number == 1 else path.with_stem(f"{path.stem} ({number})") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
