"""dqc_manifest.json: the files that dqc wrote, their checksums, and where the weights came from."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field, ValidationError, field_serializer

from dqc.checkpoint.layout import require_known_version
from dqc.checkpoint.tensor_files import FileVersion, version_of
from dqc.errors import DqcError
from dqc.io import progress
from dqc.io.public import public_value
from dqc.io.text import json_text, read_json_object

MANIFEST = "dqc_manifest.json"
CHUNK_BYTES = 1 << 21
# Its prompts, and arguments that are text or pictures, are the user's own.
PUBLIC_CALIBRATION_KEYS = ("seeds", "steps", "scheduler")


class Provenance(BaseModel):
    """It is published with the weights, so a dump of it holds no local path and no prompt."""

    # A hub id, or else the name of a folder or a file.
    base_model: str | None = None
    recipe: dict[str, Any] | None = None
    # Those that were merged into the weights, in order.
    loras: list[dict[str, Any]] = []
    # Component -> the file that took its place: its name, or its path on the hub.
    components: dict[str, str] = {}

    @field_serializer("recipe")
    def _public_recipe(self, recipe: dict[str, Any] | None) -> dict[str, Any] | None:
        if recipe is None or not isinstance(calibration := recipe.get("calibration"), dict):
            return public_value(recipe)
        kept = {key: calibration[key] for key in PUBLIC_CALIBRATION_KEYS if key in calibration}
        arguments = dict(calibration.get("arguments") or {})
        if numbers := {name: value for name, value in arguments.items() if isinstance(value, int | float)}:
            kept["arguments"] = numbers
        return public_value(recipe | {"calibration": kept})


class Manifest(BaseModel):
    format_version: int
    # File -> checksum.
    xxh3_128: dict[str, str] = Field(min_length=1)
    # The model card and licences. People edit them, after which they are theirs, and no fault.
    documents: dict[str, str] = {}
    # Weight file -> the checksum of its header, which tells a file that was swapped from one that was damaged.
    headers: dict[str, str] = {}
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


def header_checksum(path: Path) -> str:
    """Of a safetensors file, which starts with its header's length."""
    with path.open("rb") as file:
        return checksum(path, 8, int.from_bytes(file.read(8), "little"))


def unchanged(folder: Path, expected: Mapping[str, str]) -> set[str]:
    """The files that still have these checksums. Only those may dqc replace or remove."""
    inside = (name for name in expected if not Path(name).is_absolute() and ".." not in Path(name).parts)
    paths = {name: folder / name for name in inside if (folder / name).is_file()}
    return {name for name, path in paths.items() if _checksum_at(path, version_of(path.stat())) == expected[name]}


def refuse_changed(folder: Path, listed: Iterable[str], intact: Collection[str]) -> None:
    for name in sorted(listed):
        if name not in intact and (folder / name).exists():
            raise DqcError(
                f"{folder / name} is not as dqc wrote it, so it may be yours, and dqc does not replace it. "
                "Move or delete it, or choose another output."
            )


@lru_cache(maxsize=1 << 14)
def _checksum_at(path: Path, version: FileVersion) -> str:
    """An output's files are checked before the work and again after it, and are read only once."""
    return checksum(path)


def folder_with_manifest(model_folder: Path) -> Path | None:
    """A lone model has its own; a component shares its pipeline's."""
    folders = (model_folder, model_folder.absolute().parent) if model_folder.is_dir() else ()
    return next((folder for folder in folders if (folder / MANIFEST).is_file()), None)


def written_by_dqc(folder: Path) -> set[str]:
    """The files that a new checkpoint may replace."""
    manifest = Manifest.read(folder)
    names = {MANIFEST, *unchanged(folder, manifest.xxh3_128 | manifest.documents)}
    for inner in folder.glob(f"*/{MANIFEST}"):  # From `save_pretrained` into a component's folder.
        if f"{inner.parent.name}/config.json" in manifest.xxh3_128:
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
    """Check those of the files that a manifest lists, in another thread while the block reads them.

    Damage leaves a header as it was, or unreadable. So a `swappable` file with another header is the user's own.
    """
    expected, swappable = {}, {path.absolute() for path in swappable}
    for path in map(Path.absolute, files):
        if folder := folder_with_manifest(path.parent):
            manifest, name = Manifest.read(folder), path.relative_to(folder).as_posix()
            header = manifest.headers.get(name) if path in swappable else None
            if name in manifest.xxh3_128 and (header is None or header == header_checksum(path)):
                expected[path] = manifest.xxh3_128[name]
    pool = ThreadPoolExecutor(1)
    try:
        found = {path: pool.submit(checksum, path) for path in expected}
        yield
        for path, digest in found.items():
            if digest.result() != expected[path]:
                raise DqcError(
                    f"{path} has changed since it was written, so its weights cannot be trusted. Copy the checkpoint "
                    f"again, or quantize anew. If you replaced that file on purpose, delete {MANIFEST}."
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
