"""Where a model's weights came from. It travels from the source, on the live model, into each checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from dqc.checkpoint.lora import Loras, describe_loras
from dqc.checkpoint.manifest import Manifest, Provenance, folder_with_manifest
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import read_metadata
from dqc.checkpoint.tuning import follow_tuning
from dqc.errors import DqcError
from dqc.io.public import public_name
from dqc.models.components import ALONE, kinds_of, main_component
from dqc.models.groups import stored_models_of

_ATTRIBUTE = "_dqc_record"


@dataclass(frozen=True)
class ModelRecord:
    """One live model's share of a provenance. A pipeline's is put together from its models'."""

    base_model: str | None = None
    recipe: dict[str, Any] | None = None
    # The LoRAs that are merged into this model, each with its place in the order of merging.
    loras: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    # Whether it has taken other weights since it was loaded.
    is_updated: bool = False


def provenance_of_source(source: Source, lora: Loras | None = None) -> Provenance:
    """Once `lora` is merged into it."""
    recorded = _recorded(source)
    return recorded.model_copy(update={"loras": [*recorded.loras, *describe_loras(lora, source)]})


def _recorded(source: Source) -> Provenance:
    """What a dqc checkpoint recorded, or else only the model's name."""
    origin = source.models[main_component(source.kinds)].origin
    if (folder := folder_with_manifest(origin)) and _lists(manifest := Manifest.read(folder), origin, folder):
        is_taken_out = ALONE in source.models and folder != origin
        loras = [lora for lora in manifest.provenance.loras if not is_taken_out or _is_in(lora, origin.name)]
        return manifest.provenance.model_copy(update={"loras": loras})
    if origin.is_file():
        with suppress(DqcError, KeyError, ValidationError):  # Only an export of dqc's has it.
            return Provenance.model_validate_json(read_metadata(origin)["dqc"])
        return Provenance(base_model=origin.name)
    return Provenance(base_model=public_name(source.location.name))


def provenance_of_live(pipe_or_module: Any) -> Provenance:
    models = stored_models_of(pipe_or_module)
    records = {name: record for name, model in models.items() if (record := record_of(model))}
    main = records.get(main_component(kinds_of(models))) if models else None
    origin = getattr(getattr(pipe_or_module, "config", None), "_name_or_path", None)
    base_model = main.base_model if main else (public_name(str(origin)) if origin else None)
    recipe = next((record.recipe for record in (main, *records.values()) if record and record.recipe), None)
    loras: dict[tuple[int, str], dict[str, Any]] = {}
    for name, record in records.items():
        for place, lora in record.loras:
            entry = loras.setdefault((place, str(lora.get("sha256"))), {})
            entry |= lora | {"components": [*entry.get("components", ()), name]}
    return Provenance(base_model=base_model, recipe=recipe, loras=[loras[key] for key in sorted(loras)])


def note_provenance(models: Mapping[str, nn.Module], provenance: Provenance) -> None:
    main = main_component(kinds_of(models))
    for name, model in models.items():
        loras = [
            (place, lora)
            for place, lora in enumerate(provenance.loras)
            if name == ALONE or _is_in(lora, name) or (name == main and _is_in(lora, ALONE))
        ]
        set_record(model, ModelRecord(provenance.base_model, provenance.model_dump()["recipe"], loras))
        follow_tuning(model, provenance)


def note_update(model: nn.Module, is_whole: bool) -> None:
    """The weights are no longer the base model's. Of a merged LoRA, nothing is left, or nobody knows how much."""
    record = record_of(model) or ModelRecord()
    loras = [] if is_whole else [(place, lora | {"overwritten": "possibly"}) for place, lora in record.loras]
    set_record(model, replace(record, base_model=None, loras=loras, is_updated=True))


def record_of(model: nn.Module) -> ModelRecord | None:
    return getattr(model, _ATTRIBUTE, None)


def set_record(model: nn.Module, record: ModelRecord) -> None:
    if record_of(model) is None:
        model.register_load_state_dict_post_hook(_note_loaded_state)  # type: ignore[no-untyped-call]
    setattr(model, _ATTRIBUTE, record)


def _note_loaded_state(model: nn.Module, keys: Any) -> None:
    """A state dict does not say what is merged into it. peft loads its adapters this way too, and nothing else."""
    if not any(hasattr(module, "base_layer") for module in model.modules()):
        note_update(model, is_whole=False)


def _is_in(lora: Mapping[str, Any], component: str) -> bool:
    return component in lora.get("components", [ALONE])


def _lists(manifest: Manifest, model_folder: Path, folder: Path) -> bool:
    return folder == model_folder or any(name.startswith(f"{model_folder.name}/") for name in manifest.xxh3_128)
