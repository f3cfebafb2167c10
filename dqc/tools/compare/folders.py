"""Score folders of pictures that were made elsewhere."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from dqc.backends.hardware import best_device
from dqc.checkpoint.source import MODEL_CONFIG, PIPELINE_INDEX
from dqc.errors import DqcError
from dqc.io import progress
from dqc.io.text import StrPath
from dqc.tools.compare import judging
from dqc.tools.compare.command import python_call
from dqc.tools.compare.scoring import Output, Scorer
from dqc.tools.environment import describe_environment
from dqc.tools.report.output import report_folder
from dqc.tools.report.pictures import encode, picture_path
from dqc.tools.report.schema import Gates, ReferenceReport, Report, SampleReport

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def holds_pictures(path: StrPath) -> bool:
    """True for a folder of pictures, and False for a model's, which may have pictures too."""
    folder = Path(path).expanduser()
    if not folder.is_dir() or any((folder / name).exists() for name in (PIPELINE_INDEX, MODEL_CONFIG)):
        return False
    return any(file.suffix.lower() in SUFFIXES for file in folder.rglob("*"))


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
    command: str | None = None,
) -> Report:
    """Pair pictures by their paths less the extension. Animated files are scored as video."""
    command = command or python_call(compare_folders, locals())
    gates = Gates.checked(max_lpips, min_ssim, min_psnr)
    folders = [reference, *([candidates] if isinstance(candidates, str | os.PathLike) else candidates)]
    listings = [_listing(Path(folder).expanduser()) for folder in folders]
    for folder, listing in zip(folders, listings, strict=True):
        if odd := sorted(listing.keys() ^ listings[0].keys()):
            raise DqcError(
                f"{len(odd)} pictures, such as {odd[0]!r}, are in only one of {reference} and {folder}. "
                "Pairs are matched by name: rename or remove them."
            )
    scorer = Scorer.create(gates, lpips_weights, lpips_size, best_device())
    samples: list[list[SampleReport]] = [[] for _ in folders]
    with report_folder(out, tuple(map(Path, folders))) as target, progress.task("Scoring", len(listings[0])) as advance:
        for index, stem in enumerate(listings[0]):
            outputs = [_read(listing[stem]) for listing in listings]
            paths = [picture_path(number, Path(folder).name, index) for number, folder in enumerate(folders)]
            for listing, output, path, kept in zip(listings, outputs, paths, samples, strict=True):
                score = scorer.score(str(listing[stem]), outputs[0], output)
                kept.append(SampleReport(prompt=stem, seed=None, image=path, reference_image=paths[0], **dict(score)))
                target.add_picture(path, encode(output.frames))
            advance(1)
        baseline = ReferenceReport(failures=judging.faults(samples[0], "the reference's "))
        pairs = zip(folders[1:], samples[1:], strict=True)
        entries = [judging.judge(str(folder), own, gates, baseline.failures) for folder, own in pairs]
        report = Report(
            passed=all(entry.passed for entry in entries),
            model=str(reference),
            gates=gates,
            lpips=scorer.setup,
            reference=baseline,
            candidates=entries,
            duels=list(judging.duels(entries)),
            environment=describe_environment(best_device()),
            command=command,
            notes=list(filter(None, [scorer.note])),
        )
        target.write(report)
    return report


def _listing(folder: Path) -> dict[str, Path]:
    listing: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        if path.suffix.lower() not in SUFFIXES or any(part.startswith(".") for part in inside.parts):
            continue
        if (other := listing.setdefault(inside.with_suffix("").as_posix(), path)) != path:
            raise DqcError(f"{other} and {path} differ only in their extension. Remove one.")
    if not listing:
        raise DqcError(f"{folder} is not a folder with pictures in it. Pictures are compared with pictures only.")
    return listing


def _read(path: Path) -> Output:
    try:
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):  # Pillow would clip these to white.
                raise ValueError(f"its pixels are {file.mode}, not 8-bit")
            frames = [np.array(ImageOps.exif_transpose(frame).convert("RGB")) for frame in ImageSequence.Iterator(file)]
        return Output(np.stack(frames), is_video=len(frames) > 1)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DqcError(f"Cannot read {path} as a picture ({error}). Save it again, or remove it.") from error
