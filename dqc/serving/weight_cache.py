"""Quantized models in a folder or at an fsspec URL, so that a fleet quantizes once.

Object stores have neither locks nor renames. So each writer fills `<key>/<its own name>/`, and only then writes
`<key>/<its own name>.done`. Readers take an entry that has such a mark and passes its checksums.
"""

from __future__ import annotations

import logging
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from torch import nn

from dqc.checkpoint import manifest
from dqc.checkpoint.fingerprint import content_key
from dqc.checkpoint.model_files import ModelWriter
from dqc.checkpoint.new_checkpoint import seal
from dqc.checkpoint.source import Source
from dqc.errors import DqcError, first_line
from dqc.io.disk import ABANDONED_SECONDS, files_in, sync_all
from dqc.io.keys import entry_version, key_of
from dqc.io.public import protocol_of
from dqc.io.publish import Staging
from dqc.io.text import StrPath
from dqc.loading.load_plan import LoadPlan

logger = logging.getLogger(__name__)
DONE = ".done"
# When its writer began, and that writer's own name.
ENTRY_NAME = re.compile(r"(\d+)-[0-9a-f]{32}")


class WeightCache:
    """Whatever goes wrong with it is a warning, and costs time only."""

    def __init__(self, url: StrPath, load_plan: LoadPlan) -> None:
        self.url, self.load_plan = str(url), load_plan
        self.protocol = protocol_of(self.url)
        self.label = f"at the {self.protocol} URL" if self.protocol else self.url
        calibrates = load_plan.choices.awaits_calibration
        self.key = key_of(
            entry_version("weights"),
            content_key(load_plan.source, load_plan.changed, load_plan.lora, whole_pipeline=calibrates),
            load_plan.dtype,
            load_plan.changed,
            load_plan.choices.key,
            calibrates
            and (entry_version("calibration"), load_plan.recipe.calibration.model_dump(exclude_defaults=True)),
        )

    @contextmanager
    def fetched(self) -> Iterator[Source | None]:
        """The source with the cached models in place of its own, or None."""
        with ExitStack() as stack:
            source = None
            with self._tolerating("read"):
                store, folder = self._open()
                _remove_abandoned(store, folder)
                for mark in sorted(name for name in _listing(store, folder) if name.endswith(DONE)):
                    if source := self._entry(store, mark, stack):
                        break
            yield source

    def store(self, models: Mapping[str, nn.Module]) -> None:
        with self._tolerating("written"), ExitStack() as stack:
            store, folder = self._open()
            store.makedirs(folder, exist_ok=True)
            entry = f"{folder}/{int(time.time())}-{uuid.uuid4().hex}"
            is_local = isinstance(store, LocalFileSystem)
            staging = Path(entry if is_local else stack.enter_context(tempfile.TemporaryDirectory()))
            is_kept = False
            try:
                staging.mkdir(exist_ok=True)
                for name, model in models.items():
                    ModelWriter(staging / name).write(model)
                seal(Staging(staging), manifest.Provenance())
                sync_all(staging / name for name in files_in(staging))
                for name in () if is_local else files_in(staging):
                    target = f"{entry}/{name}"
                    store.makedirs(target.rpartition("/")[0], exist_ok=True)
                    store.put_file(str(staging / name), target)
                if not any(name.endswith(DONE) for name in _listing(store, folder)):  # Else a racing writer won.
                    store.pipe_file(entry + DONE, b"done\n")
                    is_kept = True
            finally:
                if not is_kept:
                    _remove(store, entry)

    def _open(self) -> tuple[Any, str]:
        store, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        return store, f"{root.rstrip('/')}/{self.key}"

    def _entry(self, store: Any, mark: str, stack: ExitStack) -> Source | None:
        entry, source = mark.removesuffix(DONE), self.load_plan.source
        folder = Path(entry)
        if not isinstance(store, LocalFileSystem):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for name in store.find(entry):
                if (copy := (folder / name.removeprefix(entry).lstrip("/")).resolve()).is_relative_to(folder.resolve()):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    store.get_file(name, str(copy))
        try:
            manifest.verify(folder)
            kinds = {name: source.models[name].model_class for name in self.load_plan.changed}
            cached = {name: Source.open(folder / name, model_class=kind).models[""] for name, kind in kinds.items()}
        except DqcError as error:
            logger.warning("Dropping a damaged entry of the cache %s: %s", self.label, error)
            _remove(store, mark)
            return None
        return replace(source, models=source.models | cached)

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store has errors of its own.
            logger.warning("The cache %s could not be %s (%s).", self.label, action, self._cause(error))

    def _cause(self, error: Exception) -> str:
        """A store's own message may quote any part of its URL."""
        if self.protocol is None or isinstance(error, ImportError):
            return first_line(error)
        if self.protocol not in fsspec.available_protocols():
            return "fsspec does not know that protocol"
        number = getattr(error, "errno", None)
        return os.strerror(number) if isinstance(number, int) and number > 0 else type(error).__name__


def _listing(store: Any, folder: str) -> list[str]:
    store.invalidate_cache()
    names = store.ls(folder, detail=False) if store.exists(folder) else []
    return [f"{folder}/{PurePosixPath(name).name}" for name in names]  # Some stores give whole paths, and some do not.


def _remove_abandoned(store: Any, folder: str) -> None:
    names = _listing(store, folder)
    for name in names:
        entry = ENTRY_NAME.fullmatch(PurePosixPath(name).name)
        if entry and int(entry[1]) < time.time() - ABANDONED_SECONDS and name + DONE not in names:
            _remove(store, name)


def _remove(store: Any, path: str) -> None:
    with suppress(Exception):  # Another process may have been first.
        store.rm(path, recursive=True)
