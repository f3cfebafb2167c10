"""Where a model's files are: a folder, or a hub repository from which only what is needed is fetched."""

from __future__ import annotations

import glob
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from dqc.checkpoint.tensor_files import StoredTensor, read_header
from dqc.errors import DqcError, RunError, first_line
from dqc.io.text import StrPath

logger = logging.getLogger(__name__)
T = TypeVar("T")

BUSY_STATUSES = (429, 500, 502, 503, 504)
FIRST_WAIT_SECONDS = 1.0
PATIENCE_SECONDS = 45.0
PIPELINE_INDEX, MODULAR_INDEX, MODEL_CONFIG = "model_index.json", "modular_model_index.json", "config.json"
GENERATION_CONFIG = "generation_config.json"
ENTRY_FILES = (PIPELINE_INDEX, MODULAR_INDEX, MODEL_CONFIG)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack", ".h5", ".onnx", ".onnx_data", ".pb")
# Weights in any format, and what comes with exports to other runtimes.
NOT_SMALL_FILES = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), "*.gguf", "*openvino*", "*.py")
# Component -> the file or folder that takes its place; or "COMPONENT=FILE", as on the command line.
Replacements = Mapping[str, StrPath] | Sequence[str]


@dataclass(frozen=True)
class HubOptions:
    """The arguments of `from_pretrained` that say which files are meant."""

    revision: str | None = None
    variant: str | None = None
    subfolder: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    cache_dir: StrPath | None = None
    # For a single-file checkpoint: the folder or hub id that has its configs.
    config: StrPath | None = None
    # Of a modular pipeline. Only its components are read.
    workflow: str | None = None
    components: Replacements | None = None
    # Whether a single file stands for its pipeline, with what it lacks from `config`.
    needs_pipeline: bool = False
    # Whether a model that only another library can read is left to it, and whether that may unpickle.
    uses_libraries: bool = False
    allow_pickle: bool = False


class Location:
    def __init__(self, model: StrPath, options: HubOptions, first_files: Sequence[str] = ENTRY_FILES) -> None:
        self.name, self.options = str(model), options
        self.root = Path(model).expanduser()
        self.is_hub = isinstance(model, str) and not self.root.exists() and _HUB_ID.fullmatch(model) is not None
        self.is_offline = options.local_files_only or huggingface_hub.is_offline_mode()
        self._revision = options.revision
        # Why the hub could not be reached, once the cache has had to stand in for it.
        self._failure: DqcError | None = None
        self._cache_dir = Path(options.cache_dir) if options.cache_dir else None
        if self.is_hub:
            self.root = self._download([self._in_repo(name) for name in first_files])
            # Later fetches name the commit, so that all files come from one even if the branch moves.
            self._revision = self.root.name
        elif not self.root.is_dir():
            kind = "a file" if self.root.exists() else "neither a folder nor a hub id like 'owner/name'"
            raise DqcError(f"{model} is {kind}. Name a diffusers folder, with model_index.json or config.json in it.")
        self.folder = self.root / (options.subfolder or "")

    def fetch_small_files(self, subfolders: Sequence[str]) -> None:
        """Configs, tokenizers and licences."""
        if self.is_hub:
            patterns = ["LICENSE*", "NOTICE*", "*config.json", "*.index*.json", *(f"{name}/*" for name in subfolders)]
            patterns.append("dqc_manifest.json")
            self._download([self._in_repo(pattern) for pattern in patterns], NOT_SMALL_FILES)

    def fetch(self, paths: Sequence[Path]) -> None:
        """Those that the repository has, side by side."""
        if self.is_hub and (absent := [path for path in paths if not path.exists()]):
            self._download([glob.escape(self._name_of(path)) for path in absent])

    def fetch_matching(self, folder: Path, pattern: str) -> None:
        self._download([PurePosixPath(glob.escape(self._name_of(folder)), pattern).as_posix()])

    def obtain(self, path: Path) -> bool:
        """Whether a file that is needed exists. Unlike `fetch`, this does not hide that the hub failed."""
        download = partial(huggingface_hub.hf_hub_download, cache_dir=self._cache_dir)
        return path.exists() or self._ask_about(path, download) is not None

    def header(self, path: Path) -> dict[str, StoredTensor] | None:
        """A file's tensors, without downloading it; None if there is no such file."""
        if path.exists():
            return read_header(path)
        remote = self._ask_about(path, huggingface_hub.parse_safetensors_file_metadata)
        return remote and {key: StoredTensor.described(path, -1, t.dtype, t.shape) for key, t in remote.tensors.items()}

    def _ask_about(self, path: Path, request: Callable[..., Any]) -> Any:
        def attempt() -> Any:
            with suppress(RemoteEntryNotFoundError):
                return request(self.name, self._name_of(path), revision=self._revision, token=self.options.token)

        if not self.is_hub or self.is_offline:
            return None
        if self._failure:
            raise self._failure
        return _ask_hub(self.name, attempt)

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _in_repo(self, pattern: str) -> str:
        return PurePosixPath((self.options.subfolder or "").strip("/"), pattern).as_posix()

    def _download(self, patterns: list[str], ignored: Sequence[str] = ()) -> Path:
        def snapshot(allowed: list[str], local_files_only: bool) -> Path:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=allowed,
                ignore_patterns=list(ignored),
                token=self.options.token,
                local_files_only=local_files_only,
                cache_dir=self._cache_dir,
            )
            return Path(folder)

        if self._failure:
            return self.root
        try:
            return _ask_hub(self.name, lambda: snapshot(patterns, self.is_offline))
        except DqcError as error:
            # Without the hub, what is cached has to do. diffusers caches no licence; needed files are checked later.
            if isinstance(error.__cause__, LocalEntryNotFoundError):
                with suppress(LocalEntryNotFoundError):
                    cached, self._failure = snapshot([], local_files_only=True), error
                    return cached
            raise


def _ask_hub(repository: str, request: Callable[[], T]) -> T:
    """The hub's client retries downloads, but not the calls that list a repository."""
    deadline, attempts = time.monotonic() + PATIENCE_SECONDS, count()
    while True:
        try:
            return request()
        except GatedRepoError as error:
            raise DqcError(
                f"{repository} is gated. Accept its licence at huggingface.co/{repository}, then run `hf auth login`."
            ) from error
        except RevisionNotFoundError as error:
            raise DqcError(f"{repository} has no such revision ({first_line(error)}). Check its spelling.") from error
        except Exception as error:  # The client raises its own errors, its HTTP library's, and OSError.
            if (response := _busy_response(error)) is None:
                raise DqcError(
                    f"{repository} is not a folder here, and could not be fetched from the hub ({first_line(error)}). "
                    "Check the spelling, your login and the network; offline, it must be in the hub's cache already."
                ) from error
            asked = response.headers.get("Retry-After", "")
            wait = max(FIRST_WAIT_SECONDS * 2 ** next(attempts), float(asked) if asked.isdecimal() else 0)
            if time.monotonic() + wait > deadline:
                cause = "is limiting your requests" if response.status_code == 429 else "is overloaded or down"
                raise RunError(
                    f"The hub {cause} (HTTP {response.status_code}), so {repository} could not be fetched. Try again "
                    "later, or use what is in the cache with --offline (local_files_only=True)."
                ) from error
            logger.warning("The hub is busy (HTTP %d). Trying again in %.0f s.", response.status_code, wait)
            time.sleep(wait)


def _busy_response(error: BaseException | None) -> Any:
    """The client often wraps the HTTP error in one that speaks of the cache."""
    while error is not None:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in BUSY_STATUSES:
            return response
        error = error.__cause__
    return None
