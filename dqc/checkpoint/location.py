"""Where a model's files are: a folder, or a hub repository from which only what is needed is fetched."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RevisionNotFoundError

from dqc.checkpoint.tensor_files import StoredTensor, read_header
from dqc.errors import DqcError, first_line
from dqc.io.text import StrPath

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".msgpack", ".h5", ".onnx", ".onnx_data", ".pb")
# Weights in any format, and what comes with exports to other runtimes.
NOT_SMALL_FILES = (*(f"*{suffix}" for suffix in WEIGHT_SUFFIXES), "*.gguf", "*openvino*", "*.py")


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


class Location:
    def __init__(self, model: StrPath, options: HubOptions) -> None:
        self.name, self.options = str(model), options
        self.root = Path(model).expanduser()
        self.is_hub = isinstance(model, str) and not self.root.exists() and _HUB_ID.fullmatch(model) is not None
        self._revision = options.revision
        if self.is_hub:
            self.root = self._download([self._in_repo(name) for name in ("model_index.json", "config.json")])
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
            self._download([self._in_repo(pattern) for pattern in patterns], NOT_SMALL_FILES)

    def fetch(self, paths: Sequence[Path]) -> None:
        if self.is_hub and (absent := [path for path in paths if not path.exists()]):
            self._download([glob.escape(path.relative_to(self.root).as_posix()) for path in absent])

    def header(self, path: Path) -> dict[str, StoredTensor] | None:
        """A file's tensors, without downloading it; None if there is no such file."""
        if path.exists():
            return read_header(path)
        if not self.is_hub or self.options.local_files_only or huggingface_hub.is_offline_mode():
            return None
        with self._hub_errors():
            try:
                remote = huggingface_hub.parse_safetensors_file_metadata(
                    self.name, path.relative_to(self.root).as_posix(), revision=self._revision, token=self.options.token
                )
            except EntryNotFoundError:
                return None
        return {name: StoredTensor.described(path, -1, t.dtype, t.shape) for name, t in remote.tensors.items()}

    def _in_repo(self, pattern: str) -> str:
        return f"{self.options.subfolder.strip('/')}/{pattern}" if self.options.subfolder else pattern

    def _download(self, patterns: list[str], ignored: Sequence[str] = ()) -> Path:
        with self._hub_errors():
            snapshot = huggingface_hub.snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=patterns,
                ignore_patterns=list(ignored),
                token=self.options.token,
                local_files_only=self.options.local_files_only,
                cache_dir=Path(self.options.cache_dir) if self.options.cache_dir else None,
            )
        return Path(snapshot)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError as error:
            raise DqcError(
                f"{self.name} is gated. Accept its licence at huggingface.co/{self.name}, then run `hf auth login`."
            ) from error
        except RevisionNotFoundError as error:
            raise DqcError(f"{self.name} has no revision {self._revision!r}. Check its spelling.") from error
        except Exception as error:  # The hub's client raises its own errors, its HTTP library's, and OSError.
            raise DqcError(
                f"{self.name} is not a folder here, and could not be fetched from the hub ({first_line(error)}). "
                "Check the spelling, your login and the network; offline, it must be in the hub's cache already."
            ) from error
