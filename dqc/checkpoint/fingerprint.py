"""Keys that change whenever anything that could change a picture does."""

from __future__ import annotations

import hashlib
from pathlib import Path

from dqc.checkpoint.assembly import Assembly
from dqc.checkpoint.lora import Loras, parse_loras
from dqc.checkpoint.manifest import checksum
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import FileVersion, version_of
from dqc.io.cache import Cache
from dqc.io.keys import key_of

SAMPLES, SAMPLE_BYTES = 256, 256


def source_key(source: Source) -> str:
    """Hashing tens of gigabytes would take minutes, so a weight file counts by its place, size and times."""
    weights, small = [path for model in source.models.values() for path in model.files], _small_files(source)
    configs = {name: model.config for name, model in source.models.items()}
    return key_of(source.pipeline_index, configs, [_identity(path) for path in (*weights, *small)])


def lora_key(loras: Loras | None) -> str:
    return key_of([(_identity(lora.path), lora.settings) for lora in parse_loras(loras)])


def content_key(source: Source, components: list[str], loras: Loras | None, whole_pipeline: bool) -> str:
    """The same on every machine: a hub model's commit, or the checksums of a folder's files."""
    location, merged = source.location, [(digest_of(lora.path), lora.settings) for lora in parse_loras(loras)]
    models = source.models if whole_pipeline else {name: source.models[name] for name in components}
    commits = {name: _commit_of(source, name) for name in models}
    is_one_commit = all(commit and commit[:2] == (location.name, location.root.name) for commit in commits.values())
    if is_one_commit and not isinstance(source, Assembly):
        return key_of(location.name, location.root.name, location.options.subfolder, location.options.variant, merged)
    files = {name: commits[name] or [digest_of(path) for path in model.files] for name, model in models.items()}
    small = [digest_of(path) for path in _small_files(source)] if whole_pipeline else []
    return key_of({name: model.config for name, model in models.items()}, files, small, merged)


def model_key(source: Source, component: str, loras: Loras | None) -> str:
    """Like `content_key`, for one model's weights. It is the same whether that was opened alone or in its pipeline."""
    merged = [(digest_of(lora.path), lora.scale, lora.alpha) for lora in parse_loras(loras)]
    return key_of(_commit_of(source, component) or sorted(map(digest_of, source.models[component].files)), merged)


def sampled_key(source: Source, component: str, loras: Loras | None) -> str:
    """Tells one training's files from another's in milliseconds. It would miss a change to a few tensors."""
    model, commit = source.models[component], _commit_of(source, component)
    digest = hashlib.sha256(repr(commit).encode() if commit else b"")
    files: list[tuple[Path, object]] = [] if commit else [(path, None) for path in model.files]
    for path, settings in (*files, *((lora.path, lora.settings) for lora in parse_loras(loras))):
        size = path.stat().st_size
        digest.update(repr((size, settings)).encode())
        with path.open("rb") as file:
            for place in range(SAMPLES):
                file.seek(size * place // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def _commit_of(source: Source, name: str) -> tuple[str, str, str, str | None] | None:
    """Of a model that is a folder on the hub. That says all, and its files may not be here."""
    component, origin = source.components.get(name), source.models[name].origin
    if component is None or not (location := component.location).is_hub or origin != component.folder:
        return None
    return location.name, location.root.name, origin.relative_to(location.root).as_posix(), component.variant


def _small_files(source: Source) -> list[Path]:
    folders = (source.folder_of(name) for name in source.accessories)
    return [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]


def digest_of(path: Path) -> str:
    """Remembered by the file's place, size and times, so that each machine reads a file for this only once."""
    return Cache.named("checksums").remember(_identity(path), lambda: checksum(path))


def _identity(path: Path) -> tuple[str, FileVersion]:
    return str(path.resolve()), version_of(path.stat())
