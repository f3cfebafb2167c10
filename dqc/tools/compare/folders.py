"""Score folders of pictures, videos and sounds that were made elsewhere."""

from __future__ import annotations

import filecmp
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dqc.backends.hardware import best_device
from dqc.checkpoint.location import MODEL_CONFIG, PIPELINE_INDEX
from dqc.errors import DqcError
from dqc.generation.media import Media
from dqc.generation.media_files import PICTURES, SOUNDS, VIDEOS
from dqc.io import progress
from dqc.io.text import StrPath
from dqc.tools.compare import results
from dqc.tools.environment import describe_environment
from dqc.tools.keywords import with_flat_keywords
from dqc.tools.metrics.base import MetricOptions
from dqc.tools.metrics.scores import Gates, faults
from dqc.tools.metrics.scoring import Scorer
from dqc.tools.report.exhibits import exhibit
from dqc.tools.report.output import report_folder
from dqc.tools.report.pictures import stem_of
from dqc.tools.report.schema import ReferenceReport, Report, SampleReport
from dqc.tools.runs.command import distinct, python_call, without_local_path

# What lies beside pictures and shows nothing. Any other file that is not scored must be the same on both sides.
SIDECARS = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".log", ".md", ".html", ".xmp", ".db", ".ini")
NAMES_SHOWN = 5


def holds_pictures(path: StrPath) -> bool:
    """True for a folder of pictures, and False for a model's, which may have pictures too."""
    folder = Path(path).expanduser()
    if not folder.is_dir() or (folder / MODEL_CONFIG).exists() or any(folder.glob(f"*{PIPELINE_INDEX}")):
        return False
    return any(map(_is_media, _files_by_name(folder).values()))


@with_flat_keywords
def compare_folders(
    reference: StrPath,
    candidates: Sequence[StrPath] | StrPath,
    *,
    out: StrPath | None = None,
    gates: Gates,
    metrics: MetricOptions,
    command: str | None = None,
) -> Report:
    """Pair pictures and videos by their paths less the extension. Whatever is not scored is named."""
    command = command or python_call(compare_folders, locals())
    paths = [reference, *([candidates] if isinstance(candidates, str | os.PathLike) else candidates)]
    names = distinct(without_local_path(str(path)) for path in paths)
    folders = [_Folder.read(name, Path(path).expanduser()) for name, path in zip(names, paths, strict=True)]
    for folder in folders:
        if odd := sorted(folder.scored.keys() ^ folders[0].scored.keys()):
            raise DqcError(
                f"{len(odd)} pictures, such as {odd[0]!r}, are in only one of {reference} and {folder.path}. "
                "Pairs are matched by name: rename or remove them."
            )
    scorer = Scorer.create(gates, metrics, best_device())
    samples: list[list[SampleReport]] = [[] for _ in folders]
    stems = folders[0].scored
    with report_folder(out, tuple(f.path for f in folders)) as target, progress.task("Scoring", len(stems)) as advance:
        for index, stem in enumerate(stems):
            expected = _read(stems[stem])
            for number, folder in enumerate(folders):
                media = _read(folder.scored[stem]) if number else expected
                score = scorer.score(str(folder.scored[stem]), expected, media)
                score.fault = score.fault or _unscored_difference(expected, media)
                first, second = (stem_of(place, folders[place].path.name, index) for place in (0, number))
                sample, files = exhibit(score, (first, second), (expected, media), stem, None)
                samples[number].append(sample)
                for path, content in files.items():
                    target.add_picture(path, content)
            advance(1)
        baseline = ReferenceReport(failures=faults(samples[0], "the reference's "))
        applied = results.applied_gates(gates, samples[0])
        entries = [
            results.judge(folder.name, own, applied, [*baseline.failures, *folder.unlike(folders[0])])
            for folder, own in zip(folders[1:], samples[1:], strict=True)
        ]
        report = results.report_of(
            entries,
            scorer,
            model=folders[0].name,
            gates=applied,
            reference=baseline,
            environment=describe_environment(best_device()),
            command=command,
        )
        report.notes += applied.notes_on_defaults(gates)
        report.notes += [f"Not scored, in {folder.name}: {_some(folder.rest)}." for folder in folders if folder.rest]
        target.write(report)
    return report


@dataclass(frozen=True)
class _Folder:
    name: str
    path: Path
    # By name, less the extension.
    scored: dict[str, Path]
    rest: dict[str, Path]

    @classmethod
    def read(cls, name: str, path: Path) -> _Folder:
        folder = cls(name, path, {}, {})
        for inside, file in _files_by_name(path).items():
            if not _is_media(file) or _is_hidden(inside):
                folder.rest[inside] = file
            elif (other := folder.scored.setdefault(_pairing_name(inside), file)) != file:
                raise DqcError(f"{other} and {file} differ only in their extension. Remove one.")
        if not folder.scored:
            raise DqcError(f"{path} is not a folder with pictures in it. Pictures are compared with pictures only.")
        return folder

    def unlike(self, reference: _Folder) -> Iterator[str]:
        def differs(name: str) -> bool:
            files = [folder.rest[name] for folder in (self, reference) if name in folder.rest]
            is_pair = len(files) == 2 and all(map(Path.is_file, files))
            return not (is_pair and filecmp.cmp(files[0], files[1], shallow=False))

        names = (
            name for name in self.rest | reference.rest if not (_is_hidden(name) or name.lower().endswith(SIDECARS))
        )
        if different := list(filter(differs, names)):
            yield f"files that dqc cannot score differ: {_some(different)}"


def _pairing_name(name: str) -> str:
    """A video's sound may lie beside it under the same name."""
    stem = name.rpartition(".")[0]
    return f"{stem} (sound)" if name.lower().endswith(SOUNDS) else stem


def _read(path: Path) -> Media:
    """Many programs give a mute video an empty track."""
    media = Media.read(path)
    audible = tuple(track for track in media.sound if not track.is_silent)
    return replace(media, sound=audible) if len(media.frames) else media


def _is_hidden(name: str) -> bool:
    return "/." in f"/{name}"


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:NAMES_SHOWN]) + f" and {len(listed) - NAMES_SHOWN} more" * (len(listed) > NAMES_SHOWN)


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in (*PICTURES, *VIDEOS, *SOUNDS)


def _files_by_name(folder: Path) -> dict[str, Path]:
    """Every file, also in linked folders, under a name that is the same whichever system wrote it."""
    listing: dict[str, Path] = {}
    for path in _walk(folder, frozenset()):
        raw = os.fsencode(path.relative_to(folder).as_posix())
        # An archive from Windows leaves its own encoding in names.
        name = text if (text := raw.decode(errors="ignore")).encode() == raw else raw.decode("cp1252", "replace")
        if (other := listing.setdefault(unicodedata.normalize("NFC", name), path)) != path:
            raise DqcError(f"{other!r} and {path!r} are two spellings of one name. Remove one.")
    return listing


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if folder.is_dir() and folder.resolve() not in above:
        for path in sorted(folder.iterdir()):
            yield from _walk(path, above | {folder.resolve()}) if path.is_dir() else [path]


def _unscored_difference(expected: Media, actual: Media) -> str | None:
    # A video file may not say how long its last frame lasts, and some round each time to a millisecond.
    if not all(math.isclose(a, b, abs_tol=1.01) for a, b in zip(expected.durations, actual.durations, strict=False)):
        return "frame durations differ"
    return None
