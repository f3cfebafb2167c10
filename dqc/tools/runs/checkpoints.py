"""The files that a candidate names, and their places. `classes` are those of the reference's components."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from dqc.checkpoint.file_parts import is_single_file
from dqc.checkpoint.location import ENTRY_FILES
from dqc.checkpoint.manifest import MANIFEST
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.models.components import ALONE
from dqc.tools.runs.command import files_in_list


def files_of(given: str, classes: Mapping[str, type]) -> list[tuple[str, str]]:
    """Each checkpoint that a candidate names, with the component that it replaces, if that is said."""
    path = Path(given).expanduser()
    is_export = (path / MANIFEST).is_file() and not any((path / entry).is_file() for entry in ENTRY_FILES)
    if is_export and (files := sorted(filter(is_single_file, path.iterdir()))):
        # `--format comfyui` ends a file's name with its component, wherever there could be doubt.
        endings = [file.stem.rpartition("-")[2] for file in files]
        return [(str(file), ending if ending in classes else "") for file, ending in zip(files, endings, strict=True)]
    if os.path.exists(path):
        return [(given, "")]
    listed = []
    for text in files_in_list(given):
        file, at, component = text.rpartition("@")
        listed.append((file, component) if at and component.isidentifier() else (text, ""))
    return listed


def place_of(classes: Mapping[str, type], name: str, checkpoint: Source, component: str) -> str:
    """The component of the reference that a checkpoint of one model replaces."""
    model_class = checkpoint.models[ALONE].model_class
    places = [place for place in classes if classes[place] is model_class and component in ("", place)]
    if len(places) != 1:
        cure = f"Say which it replaces: {name}@{places[-1]}." if places else "Compare it with its own original."
        raise DqcError(
            f"{name} is a lone {model_class.__name__}, and the reference has {len(places)} of those"
            f"{f' as its {component}' * bool(component)}. {cure}"
        )
    return places[0]
