"""dqc_manifest.json: the files that dqc wrote, their checksums, and where the weights came from."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field, ValidationError

from dqc.checkpoint.layout import require_known_version
from dqc.errors import DqcError
from dqc.io import progress
from dqc.io.text import json_text, read_json_object

logger = logging.getLogger(__name__)

MANIFEST = "dqc_manifest.json"
CHUNK_BYTES = 1 << 21


class Provenance(BaseModel):
    """It holds no local path."""

    # A hub id, or else the name of a folder or a file.
    base_model: str | None = None
    recipe: dict[str, Any] | None = None
    # Those that were merged into the weights, in order.
    loras: list[dict[str, Any]] = []


class Manifest(BaseModel):
    format_version: int
    # File -> checksum.
    xxh3_128: dict[str, str] = Field(min_length=1)
    # The model card and licences. People edit them, after which they are theirs, and no fault.
    documents: dict[str, str] = {}
    provenance: Provenance = Provenance()

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        stored = read_json_object(folder / MANIFEST)
        require_known_version(stored.get("format_version"), folder / MANIFEST)
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise DqcError(f"{folder / MANIFEST} is damaged, or lists no files. Copy the checkpoint again.") from error

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json_text(self.model_dump(exclude_defaults=True)))


def checksum(path: Path, offset: int = 0, length: float = math.inf) -> str:
    """Against damage, not forgery. SHA-256 would take as long as the quantizing."""
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while count := file.readinto(buffer[: int(min(length, CHUNK_BYTES))]):
            digest.update(buffer[:count])
            length -= count
    return digest.hexdigest()


def checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(checksum, (folder / name for name in names)), strict=True))


def folder_with_manifest(model_folder: Path) -> Path | None:
    """A lone model has its own; a component shares its pipeline's."""
    folders = (model_folder, model_folder.absolute().parent) if model_folder.is_dir() else ()
    return next((folder for folder in folders if (folder / MANIFEST).is_file()), None)


def written_by_dqc(folder: Path) -> set[str]:
    """The files that a new checkpoint may replace."""
    manifest = Manifest.read(folder)
    unedited = (
        name for name, own in manifest.documents.items() if (folder / name).is_file() and checksum(folder / name) == own
    )
    names = {MANIFEST, *manifest.xxh3_128, *unedited}
    for inner in folder.glob(f"*/{MANIFEST}"):  # From `save_pretrained` into a component's folder.
        if f"{inner.parent.name}/config.json" in names:
            names |= {f"{inner.parent.name}/{name}" for name in written_by_dqc(inner.parent)}
    return names


def verify(folder: Path) -> int:
    """Return the number of files, all of which are as they were written."""
    if not (folder / MANIFEST).is_file():
        raise DqcError(f"{folder} has no {MANIFEST}, so it has no checksums. Name the top of a dqc checkpoint.")
    expected = Manifest.read(folder).xxh3_128
    with progress.task("Verifying", len(expected)) as advance:
        for name, digest in expected.items():
            if not (is_there := (folder / name).is_file()) or checksum(folder / name) != digest:
                state = "has changed since it was written" if is_there else "is missing"
                raise DqcError(f"{folder / name} {state}. Copy the checkpoint again, or quantize anew.")
            advance(1)
    return len(expected)


@contextmanager
def verifying(files: Iterable[Path], swappable: Collection[Path] = ()) -> Iterator[None]:
    """Check those of the files that a manifest lists, in another thread while the block reads them."""
    expected = {}
    for path in map(Path.absolute, files):
        if folder := folder_with_manifest(path.parent):
            expected[path] = Manifest.read(folder).xxh3_128.get(path.relative_to(folder).as_posix())
    pool = ThreadPoolExecutor(1)
    try:
        found = {path: pool.submit(checksum, path) for path, digest in expected.items() if digest}
        yield
        for path, digest in found.items():
            if digest.result() == expected[path]:
                continue
            if path in map(Path.absolute, swappable):
                logger.warning("%s is not the file that dqc wrote. Unless you swapped it, copy it again.", path)
            else:
                raise DqcError(
                    f"{path} has changed since it was written, so its weights cannot be trusted. Copy the checkpoint "
                    f"again, or quantize anew. If you replaced that file on purpose, delete {MANIFEST}."
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
