"""Score folders of pictures and videos that were made elsewhere."""

from __future__ import annotations

import filecmp
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dqc.backends.hardware import best_device
from dqc.checkpoint.location import MODEL_CONFIG, PIPELINE_INDEX
from dqc.errors import DqcError
from dqc.io import progress
from dqc.io.text import StrPath
from dqc.tools.compare import judging
from dqc.tools.compare.command import distinct, python_call, without_local_path
from dqc.tools.compare.media import Media, files_by_name, is_media, read_media
from dqc.tools.compare.scoring import Output, Scorer
from dqc.tools.environment import describe_environment
from dqc.tools.report.output import report_folder
from dqc.tools.report.pictures import encode, picture_path
from dqc.tools.report.schema import Gates, ReferenceReport, Report, SampleReport

# What lies beside pictures and shows nothing. Any other file that is not scored must be the same on both sides.
SIDECARS = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".log", ".md", ".html", ".xmp", ".db", ".ini")
NAMES_SHOWN = 5


def holds_pictures(path: StrPath) -> bool:
    """True for a folder of pictures, and False for a model's, which may have pictures too."""
    folder = Path(path).expanduser()
    if not folder.is_dir() or (folder / MODEL_CONFIG).exists() or any(folder.glob(f"*{PIPELINE_INDEX}")):
        return False
    return any(map(is_media, files_by_name(folder).values()))


def compare_folders(
    reference: StrPath,
    candidates: Sequence[StrPath] | StrPath,
    *,
    out: StrPath | None = None,
    max_lpips: float | None = None,
    min_ssim: float | None = None,
    min_psnr: float | None = None,
    lpips_weights: StrPath | None = None,
    lpips_size: int | None = None,
    lpips_network: str | None = None,
    command: str | None = None,
) -> Report:
    """Pair pictures and videos by their paths less the extension. Whatever is not scored is named."""
    command = command or python_call(compare_folders, locals())
    gates = Gates.checked(max_lpips, min_ssim, min_psnr)
    paths = [reference, *([candidates] if isinstance(candidates, str | os.PathLike) else candidates)]
    names = distinct(without_local_path(str(path)) for path in paths)
    folders = [_Folder.read(name, Path(path).expanduser()) for name, path in zip(names, paths, strict=True)]
    for folder in folders:
        if odd := sorted(folder.scored.keys() ^ folders[0].scored.keys()):
            raise DqcError(
                f"{len(odd)} pictures, such as {odd[0]!r}, are in only one of {reference} and {folder.path}. "
                "Pairs are matched by name: rename or remove them."
            )
    scorer = Scorer.create(gates, lpips_weights, lpips_size, best_device(), network=lpips_network)
    samples: list[list[SampleReport]] = [[] for _ in folders]
    stems = folders[0].scored
    with report_folder(out, tuple(f.path for f in folders)) as target, progress.task("Scoring", len(stems)) as advance:
        for index, stem in enumerate(stems):
            expected = read_media(stems[stem])
            for number, folder in enumerate(folders):
                media = read_media(folder.scored[stem]) if number else expected
                score = scorer.score(str(folder.scored[stem]), _output(expected), _output(media))
                score.fault = score.fault or _unscored_difference(expected, media)
                image, first = (picture_path(place, folders[place].path.name, index) for place in (number, 0))
                samples[number].append(
                    SampleReport(prompt=stem, seed=None, image=image, reference_image=first, **dict(score))
                )
                target.add_picture(image, encode(media.frames))
            advance(1)
        baseline = ReferenceReport(failures=judging.faults(samples[0], "the reference's "))
        entries = [
            judging.judge(folder.name, own, gates, [*baseline.failures, *folder.unlike(folders[0])])
            for folder, own in zip(folders[1:], samples[1:], strict=True)
        ]
        report = Report(
            passed=all(entry.passed for entry in entries),
            model=folders[0].name,
            gates=gates,
            lpips=scorer.setup,
            reference=baseline,
            candidates=entries,
            duels=list(judging.paired_comparisons(entries)),
            environment=describe_environment(best_device()),
            command=command,
            notes=[
                *filter(None, [scorer.note]),
                *(f"Not scored, in {f.name}: {_some(f.rest)}." for f in folders if f.rest),
            ],
        )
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
        for inside, file in files_by_name(path).items():
            if not is_media(file) or _is_hidden(inside):
                folder.rest[inside] = file
            elif (other := folder.scored.setdefault(inside.rpartition(".")[0], file)) != file:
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


def _is_hidden(name: str) -> bool:
    return "/." in f"/{name}"


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:NAMES_SHOWN]) + f" and {len(listed) - NAMES_SHOWN} more" * (len(listed) > NAMES_SHOWN)


def _output(media: Media) -> Output:
    return Output(media.frames, is_video=len(media.frames) > 1)


def _unscored_difference(expected: Media, actual: Media) -> str | None:
    # A video file may not say how long its last frame lasts, and some round each time to a millisecond.
    if not all(math.isclose(a, b, abs_tol=1.01) for a, b in zip(expected.durations, actual.durations, strict=False)):
        return "frame durations differ"
    return "the sound differs" if expected.sound != actual.sound else None
