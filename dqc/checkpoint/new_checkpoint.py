"""The folder of a checkpoint that is being written: what it may replace, its model card and its manifest."""

from __future__ import annotations

import json
import shutil
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from dqc.checkpoint.layout import FORMAT_VERSION
from dqc.checkpoint.location import MODULAR_INDEX, PIPELINE_INDEX, WEIGHT_SUFFIXES
from dqc.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    Provenance,
    checksums,
    header_checksum,
    refuse_changed,
    written_by_dqc,
)
from dqc.checkpoint.model_card import MODEL_CARD, PICTURES, CardFacts, model_card
from dqc.errors import DqcError
from dqc.io.disk import require_room, sync_all
from dqc.io.public import public_config
from dqc.io.publish import Staging, publish_folder, refuse_file_name
from dqc.io.text import json_text

# Beside the weights, and for people. The user's own version of one takes precedence over dqc's.
DOCUMENTS = (MODEL_CARD, PICTURES, "LICENSE", "NOTICE")
SYNC_SECONDS = 0.2


@contextmanager
def new_checkpoint(
    out: Path,
    size: int,
    provenance: Provenance,
    force: bool,
    inputs: Collection[Path] = (),
    layout: str = "dqc",
    facts: CardFacts | None = None,
) -> Iterator[Staging]:
    cure = "Name a folder. For one .safetensors file, pass --format comfyui."
    refuse_file_name(out, (*WEIGHT_SUFFIXES, ".sft", ".gguf"), cure)
    earlier = partial(_earlier_checkpoint, out, force)
    with publish_folder(out, earlier, inputs) as staging:
        if facts and facts.proof:
            _require_room_for_a_card(out, earlier())
        require_room(staging.folder, size - sum((staging.folder / name).stat().st_size for name in staging.files), out)
        with _syncing(staging.folder):
            yield staging
        shutil.rmtree(staging.folder / PICTURES, ignore_errors=True)  # Those of a run that was cut short.
        card = model_card(provenance, layout, staging.folder, facts)
        (staging.folder / MODEL_CARD).write_text(card, encoding="utf-8")
        for name in staging.files:
            if name.startswith(DOCUMENTS) and (out / name).exists() and name not in earlier():
                (staging.folder / name).unlink()
        seal(staging, provenance)


def _require_room_for_a_card(out: Path, replaceable: Collection[str]) -> None:
    """The user's own card would stay, and the report would be dropped without a word."""
    for path in (out / MODEL_CARD, *sorted((out / PICTURES).glob("*"))):
        if path.exists() and path.relative_to(out).as_posix() not in replaceable:
            raise DqcError(f"{path} is not as dqc wrote it, and --report would replace it. Move it first.")


def seal(staging: Staging, provenance: Provenance) -> None:
    """Take local paths out of the staged configs, and list all the files in a manifest."""
    folder, names = staging.folder, [name for name in staging.files if name != MANIFEST]
    for name in names:
        if name.endswith(("config.json", PIPELINE_INDEX, MODULAR_INDEX)):
            _drop_local_paths(folder / name)
    documents = [name for name in names if name.startswith(DOCUMENTS)]
    Manifest(
        format_version=FORMAT_VERSION,
        xxh3_128=checksums(folder, [name for name in names if name not in documents]),
        documents=checksums(folder, documents),
        headers={name: header_checksum(folder / name) for name in names if name.endswith(".safetensors")},
        provenance=provenance,
    ).write(folder)


def _drop_local_paths(path: Path) -> None:
    with suppress(ValueError, RecursionError):  # No library reads such a file either.
        config = json.loads(path.read_bytes())
        if (cleaned := public_config(config)) != config:
            path.write_text(json_text(cleaned, allow_nan=True))


def _earlier_checkpoint(out: Path, force: bool) -> set[str]:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return set()
    if not (out / MANIFEST).is_file():
        raise DqcError(f"{out} exists, and is not a checkpoint of dqc, so even --force keeps it. Choose another.")
    if not force:
        raise DqcError(f"{out} exists. Pass --force (force=True) to replace it, or choose another folder.")
    names = written_by_dqc(out)
    refuse_changed(out, Manifest.read(out).xxh3_128, names)
    return names


@contextmanager
def _syncing(folder: Path) -> Iterator[None]:
    """Keep the disk busy while the folder is written, so that little is left to wait for at the end."""
    done = threading.Event()

    def keep_syncing() -> None:
        while not done.wait(SYNC_SECONDS):
            with suppress(FileNotFoundError):  # An earlier run's work may be being discarded.
                sync_all(folder.rglob("*.safetensors"))

    with ThreadPoolExecutor(1) as pool:
        syncer = pool.submit(keep_syncing)
        try:
            yield
        finally:
            done.set()
        syncer.result()  # The system reports a failed write only once.
