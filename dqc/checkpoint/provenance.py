"""Where a model's weights came from. It travels from the source, on the live model, into each checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from dqc.checkpoint.assembly import Assembly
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
    # The file that it came from, if that took the place of the pipeline's own.
    file: str | None = None


def provenance_of_source(source: Source, lora: Loras | None = None) -> Provenance:
    """Once `lora` is merged into it."""
    recorded = _recorded(source)
    return recorded.model_copy(update={"loras": [*recorded.loras, *describe_loras(lora, source)]})


def _recorded(source: Source) -> Provenance:
    if not isinstance(source, Assembly) or not source.replaced:
        return _recorded_with(source, main_component(source.kinds), is_taken_out=ALONE in source.models)
    records = {name: _recorded_with(source, name, is_taken_out=True) for name in source.models}
    loras: dict[tuple[Any, Any], dict[str, Any]] = {}
    for name, record in records.items():
        # An export's files all carry one record.
        is_shared = source.models[name].origin.is_file()
        for lora in record.loras:
            if not is_shared or _is_in(lora, name) or _is_in(lora, ALONE):
                entry = loras.setdefault((lora.get("sha256"), lora.get("scale")), lora | {"components": []})
                entry["components"].append(name)
    earlier = {name: record.components[name] for name, record in records.items() if name in record.components}
    changes = {"loras": list(loras.values()), "components": earlier | source.replaced}
    return records[main_component(source.kinds)].model_copy(update=changes)


def _recorded_with(source: Source, component: str, is_taken_out: bool) -> Provenance:
    """What dqc recorded where it wrote that model, or else only a name. `is_taken_out` of its pipeline."""
    origin = source.models[component].origin
    if (folder := folder_with_manifest(origin)) and _lists(manifest := Manifest.read(folder), origin, folder):
        if not is_taken_out or folder == origin:
            return manifest.provenance
        loras = [lora for lora in manifest.provenance.loras if _is_in(lora, origin.name)]
        file = manifest.provenance.components.get(origin.name)
        replaced = {component: file} if component and file else {}
        return manifest.provenance.model_copy(update={"loras": loras, "components": replaced})
    if origin.is_file():
        with suppress(DqcError, KeyError, ValidationError):  # Only an export of dqc's has it.
            return Provenance.model_validate_json(read_metadata(origin)["dqc"])
        return Provenance(base_model=origin.name)
    is_replaced = isinstance(source, Assembly) and component in source.replaced
    location = source.components[component].location if is_replaced else source.location
    return Provenance(base_model=public_name(location.name))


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
    files = {name: record.file for name, record in records.items() if name and record.file}
    in_order = [loras[key] for key in sorted(loras)]
    return Provenance(base_model=base_model, recipe=recipe, loras=in_order, components=files)


def note_provenance(models: Mapping[str, nn.Module], provenance: Provenance) -> None:
    main = main_component(kinds_of(models))
    for name, model in models.items():
        loras = [
            (place, lora)
            for place, lora in enumerate(provenance.loras)
            if name == ALONE or _is_in(lora, name) or (name == main and _is_in(lora, ALONE))
        ]
        recipe, file = provenance.model_dump()["recipe"], provenance.components.get(name)
        set_record(model, ModelRecord(provenance.base_model, recipe, loras, file=file))
        follow_tuning(model, provenance)


def note_update(model: nn.Module, is_whole: bool) -> None:
    """The weights are no longer the base model's. Of a merged LoRA, nothing is left, or nobody knows how much."""
    record = record_of(model) or ModelRecord()
    loras = [] if is_whole else [(place, lora | {"overwritten": "possibly"}) for place, lora in record.loras]
    set_record(model, replace(record, base_model=None, loras=loras, is_updated=True, file=None))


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
