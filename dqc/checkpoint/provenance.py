"""Where a model's weights came from. It travels from the source, on the live model, into each checkpoint."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from dqc.checkpoint.lora import Loras, describe_loras
from dqc.checkpoint.manifest import Manifest, Provenance, folder_with_manifest
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import read_metadata
from dqc.errors import DqcError
from dqc.models.components import denoisers_of, main_component, models_of

_ATTRIBUTE = "_dqc_provenance"


def provenance_of_source(source: Source, lora: Loras | None = None) -> Provenance:
    """Once `lora` is merged into it."""
    recorded = _recorded(source)
    return recorded.model_copy(update={"loras": [*recorded.loras, *describe_loras(lora, source)]})


def _recorded(source: Source) -> Provenance:
    """What a dqc checkpoint recorded, or else only the model's name."""
    origin = source.models[main_component(source.kinds)].origin
    if (folder := folder_with_manifest(origin)) and _lists(manifest := Manifest.read(folder), origin, folder):
        return manifest.provenance
    if origin.is_file():
        with suppress(DqcError, KeyError, ValidationError):  # Only an export of dqc's has it.
            return Provenance.model_validate_json(read_metadata(origin)["dqc"])
        return Provenance(base_model=origin.name)
    return Provenance(base_model=public_name(source.location.name))


def provenance_of_live(pipe_or_module: Any) -> Provenance:
    models = models_of(pipe_or_module)
    for name in denoisers_of(pipe_or_module) | models:
        if noted := getattr(models[name], _ATTRIBUTE, None):
            return Provenance.model_validate(noted)
    origin = getattr(getattr(pipe_or_module, "config", None), "_name_or_path", None)
    return Provenance(base_model=public_name(str(origin)) if origin else None)


def note_provenance(model: nn.Module, provenance: Provenance) -> None:
    setattr(model, _ATTRIBUTE, provenance.model_dump())


def public_name(name: str) -> str:
    """A hub id as it is; of a local path, the repository that the hub's cache holds there, or only its last part."""
    path = Path(name).expanduser()
    if not path.is_absolute() and not path.exists() and len(path.parts) == 2:
        return name
    cached = (part.split("--")[1:] for part in path.parts if part.startswith("models--") and not path.is_file())
    return "/".join(next(cached, [Path(os.path.abspath(path)).name]))


def _lists(manifest: Manifest, model_folder: Path, folder: Path) -> bool:
    return folder == model_folder or any(name.startswith(f"{model_folder.name}/") for name in manifest.xxh3_128)
