"""Find what `--with COMPONENT=FILE` names: a file or a model's folder, here or on the hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dqc.checkpoint.components import Component, list_components
from dqc.checkpoint.file_parts import refuse_other_file
from dqc.checkpoint.foreign.gguf import shard_names
from dqc.checkpoint.location import ENTRY_FILES, WEIGHT_SUFFIXES, HubOptions, Location, Replacements
from dqc.errors import DqcError, RunError
from dqc.io.public import public_name
from dqc.io.text import StrPath
from dqc.models.components import ALONE

_HUB_PATH = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<path>.*))?")
# A repository often has one vision tower in several precisions. The first that matches is fetched.
_VISION_TOWERS = ("*mmproj*[bB][fF]16*.gguf", "*mmproj*[fF]16*.gguf", "*mmproj*.gguf")


class HubPath(NamedTuple):
    repository: str
    revision: str | None
    path: PurePosixPath

    @classmethod
    def of(cls, given: StrPath) -> HubPath | None:
        """`owner/repo[@revision][/path]`. What starts with a folder here is a local path, even if it is misspelt."""
        if not isinstance(given, str) or not (match := _HUB_PATH.fullmatch(given)):
            return None
        path = PurePosixPath(match["path"] or "")
        if os.path.exists(given.partition("/")[0]) or ".." in path.parts or path.is_absolute():
            return None
        return cls(match["repository"], match["revision"], path)

    def location(self, options: HubOptions, subfolder: PurePosixPath, patterns: Sequence[str]) -> Location:
        """The login and the cache are the pipeline's. Its revision means nothing in another repository."""
        inside = str(subfolder) if subfolder.parts else None
        options = replace(options, revision=self.revision, subfolder=inside, workflow=None)
        return Location(self.repository, options, patterns)


def parse_replacements(given: Replacements | None) -> dict[str, StrPath]:
    parsed: dict[str, StrPath] = {}
    pairs: list[tuple[str, StrPath]]
    if isinstance(given, str | list | tuple):
        pairs = [text.partition("=")[::2] for text in map(str, [given] if isinstance(given, str) else given)]
    else:
        pairs = list(dict(given or {}).items())  # type: ignore[arg-type]
    for name, file in pairs:
        if not isinstance(file, str | os.PathLike):
            raise DqcError(
                f"components= takes files and folders, and its {name} is a {type(file).__name__}. Name its file, or "
                "set that attribute of the loaded pipeline."
            )
        if not str(name).isidentifier() or not file:
            raise DqcError(f"--with {name} needs a component and a file, as in --with transformer=model.gguf.")
        if name in parsed:
            raise DqcError(f"--with names the {name} twice. Keep one.")
        parsed[name] = file
    return parsed


def name_for_records(given: StrPath) -> str:
    return str(given) if HubPath.of(given) else public_name(os.path.abspath(os.path.expanduser(given)))


def require_findable(given: StrPath) -> None:
    """As far as that can be told with no download."""
    path, is_on_hub = Path(given).expanduser(), HubPath.of(given) is not None
    if not is_on_hub and not path.exists():
        raise DqcError(f"There is no file {given}. Check the path. One on the hub is written owner/repo/file.")


def local_file(given: StrPath, options: HubOptions, with_vision_tower: bool = False) -> Path:
    """From the hub, it is downloaded with the files that belong to it, and no others."""
    require_findable(given)
    if (hub := HubPath.of(given)) is None:
        return Path(given).expanduser()
    try:
        location = hub.location(options, PurePosixPath(), [glob.escape(str(hub.path))])
    except RunError:
        raise
    except DqcError as error:
        raise DqcError(f"There is no file {given} here, and {error}") from error
    if not location.obtain(path := location.root / hub.path):
        where = "the hub's cache, and dqc is offline" if location.is_offline else hub.repository
        raise DqcError(f"There is no file {hub.path} in {where}. Check its name at huggingface.co/{hub.repository}.")
    if path.suffix.lower() == ".gguf":
        location.fetch([path.with_name(name) for name in shard_names(path)])
        for pattern in _VISION_TOWERS if with_vision_tower else ():
            if not any(path.parent.glob(_VISION_TOWERS[-1])):
                location.fetch_matching(path.parent, pattern)
    return path


def folder_component(given: StrPath, name: str, original: Component, options: HubOptions) -> Component:
    """A model's folder, or the component of that name in a pipeline's. No weight is downloaded yet."""
    if (path := Path(given).expanduser()).is_file() or (path.suffix.lower() in WEIGHT_SUFFIXES and not path.is_dir()):
        refuse_other_file(given)
    if hub := HubPath.of(given):
        location = hub.location(options, hub.path, ENTRY_FILES)
    else:
        location = Location(path, replace(options, subfolder=None, workflow=None))
    index, components = list_components(location)
    if (found := components.get(ALONE if index is None else name)) is None:
        raise DqcError(f"{given} is a pipeline with no {name}. Name the folder of the model that is meant.")
    # A text encoder may be saved with a head or a decoder that the pipeline does not use.
    config_class = getattr(original.kind, "config_class", None)
    is_same_model = config_class is not None and config_class is getattr(found.kind, "config_class", None)
    if found.kind is not original.kind and not is_same_model:
        raise DqcError(
            f"{given} is a {found.kind.__name__}, but the pipeline's {name} is a {original.kind.__name__}. "
            "Name another version of that model."
        )
    return replace(found, kind=original.kind)
