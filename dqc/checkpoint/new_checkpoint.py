"""The folder of a checkpoint that is being written: what it may replace, and the manifest that completes it."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from dqc.checkpoint.layout import FORMAT_VERSION
from dqc.checkpoint.manifest import MANIFEST, Manifest, Provenance, checksums, written_by_dqc
from dqc.checkpoint.model_card import MODEL_CARD, model_card
from dqc.errors import DqcError
from dqc.io.disk import require_room, sync_all
from dqc.io.publish import Staging, publish_folder

# Beside the weights, and for people. The user's own version of one takes precedence over dqc's.
DOCUMENTS = (MODEL_CARD, "LICENSE", "NOTICE")
SYNC_SECONDS = 0.2


@contextmanager
def new_checkpoint(
    out: Path, size: int, provenance: Provenance, force: bool, inputs: Collection[Path] = (), layout: str = "dqc"
) -> Iterator[Staging]:
    earlier = partial(_earlier_checkpoint, out, force)
    with publish_folder(out, earlier, inputs) as staging:
        require_room(staging.folder, size - sum((staging.folder / name).stat().st_size for name in staging.files), out)
        with _syncing(staging.folder):
            yield staging
        (staging.folder / MODEL_CARD).write_text(model_card(provenance, layout), encoding="utf-8")
        for name in staging.files:
            if name.startswith(DOCUMENTS) and (out / name).exists() and name not in earlier():
                (staging.folder / name).unlink()
        seal(staging, provenance)


def seal(staging: Staging, provenance: Provenance) -> None:
    """List the staged files in a manifest."""
    folder, names = staging.folder, [name for name in staging.files if name != MANIFEST]
    documents = [name for name in names if name.startswith(DOCUMENTS)]
    Manifest(
        format_version=FORMAT_VERSION,
        xxh3_128=checksums(folder, [name for name in names if name not in documents]),
        documents=checksums(folder, documents),
        provenance=provenance,
    ).write(folder)


def _earlier_checkpoint(out: Path, force: bool) -> set[str]:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return set()
    if not (out / MANIFEST).is_file():
        raise DqcError(f"{out} exists, and is not a checkpoint of dqc, so even --force keeps it. Choose another.")
    if not force:
        raise DqcError(f"{out} exists. Pass --force (force=True) to replace it, or choose another folder.")
    return written_by_dqc(out)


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
