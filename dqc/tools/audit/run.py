"""Open a file and its base, and judge every tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dqc.checkpoint.file_parts import is_single_file
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras, read_changes
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.provenance import provenance_of_source
from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.split_off import read_split_off, split_off_of
from dqc.checkpoint.stored_model import StoredModel, is_quantized_by_dqc
from dqc.errors import DqcError
from dqc.io import progress
from dqc.loading.load_plan import skeleton
from dqc.loading.stream import Stream
from dqc.models.components import ALONE, main_component, qualified
from dqc.tools.audit.causes import diagnose
from dqc.tools.audit.expected import GPTQ_ALLOWANCE
from dqc.tools.audit.measuring import measure
from dqc.tools.audit.pairs import Pair, pairs_of
from dqc.tools.audit.schema import Audit, Cause, LayerAudit
from dqc.tools.runs.checkpoints import files_of, place_of

# What a LoRA, or one of its kin of full rank, can look like.
_LIKE_A_LORA = (Cause.MERGE, Cause.UNKNOWN)


@dataclass(frozen=True)
class _Part:
    """One model of the file."""

    # The base's component that it is a version of.
    component: str
    stored: StoredModel
    recipe: dict[str, Any] | None
    # Those that it records.
    loras: list[dict[str, Any]]
    # What the file lacks, and was taken from the base.
    lent: Collection[str] = ()


@torch.no_grad()
def audit(file: str, base_model: str, options: HubOptions, lora: Loras | None = None) -> Audit:
    """`options` say which files the base is, and `lora` is merged into it."""
    base = open_source(base_model, options if is_single_file(base_model) else replace(options, config=None), True)
    parts = [part for part in _parts(file, base, options) if part.stored.files != base.models[part.component].files]
    if not parts:
        raise DqcError(f"{file} and {base_model} are the same files. Name the original with --against.")
    split_off, notes = _split_off(parts, base)
    parts += split_off
    for part in parts:
        if base.models[part.component].quantization:
            raise DqcError(f"{base.models[part.component].origin} is quantized too. Name the original with --against.")
    base = base.downloaded([part.component for part in parts])
    changes, given = read_changes(lora, base), provenance_of_source(base, lora).loras
    pairs = []
    for part in parts:
        original = base.models[part.component]
        stream = Stream.match(skeleton(original, original.dtype), original, changes.get(part.component))
        own = (pair for pair in pairs_of(part.stored, stream) if pair.name not in part.lent)
        pairs.append([_as_calibrated(pair, part) for pair in own])
    layers: list[LayerAudit] = []
    with progress.task("Comparing", sum(pair.base.rows * pair.base.columns for of in pairs for pair in of)) as advance:
        for part, its_pairs in zip(parts, pairs, strict=True):
            absent = [record for record in part.loras if record.get("sha256") not in map(_checksum_of, given)]
            layers += [_judge(pair, part.component, bool(absent), advance) for pair in its_pairs]
            notes += map(_about_absent_lora, absent)
    return Audit(passed=not any(layer.is_faulty for layer in layers), layers=layers, notes=list(dict.fromkeys(notes)))


def _parts(given: str, base: Source, options: HubOptions) -> Iterator[_Part]:
    classes = {name: stored.model_class for name, stored in base.models.items()}
    for path, component in files_of(given, classes):
        file = _open(path, base, options)
        provenance = provenance_of_source(file)
        if file.pipeline_index is None:
            yield _part(place_of(classes, path, file, component), file, ALONE, provenance)
        elif base.pipeline_index is None:
            places = [name for name, stored in file.models.items() if stored.model_class is classes[ALONE]]
            if len(places) != 1:
                raise DqcError(
                    f"{path} has {len(places)} models like the base, a lone {classes[ALONE].__name__}. Name the whole "
                    "base pipeline, or one model's folder."
                )
            yield _part(ALONE, file, places[0], provenance)
        else:
            for name, stored in file.models.items():
                if classes.get(name) is not stored.model_class:
                    raise DqcError(
                        f"The base has no {stored.model_class.__name__} as its {name}, and {path} has. Name its own "
                        "original with --against."
                    )
                yield _part(name, file, name, provenance)


def _split_off(parts: list[_Part], base: Source) -> tuple[list[_Part], list[str]]:
    """What a denoiser's file holds of other components, and a note for each that the base lacks."""
    found, notes = [], []
    for part in parts:
        for name, tensors in split_off_of(part.stored).items():
            if name not in base.models:
                notes.append(f"What it holds of the {name} was not checked. For that, name the whole base pipeline.")
            elif not any(other.component == name for other in parts):
                stored = read_split_off(part.stored, name, tensors, base.downloaded([name]).models[name])
                lent = [
                    key.removesuffix(".weight") for key, held in stored.tensors.items() if held.path != stored.origin
                ]
                found.append(replace(part, component=name, stored=stored, lent=lent))
    return found, notes


def _open(path: str, base: Source, options: HubOptions) -> Source:
    """A single file is read with the base's configs, unless others are named."""
    if not is_single_file(path):
        return open_source(path, HubOptions(local_files_only=options.local_files_only))
    of_base = replace(base.location.options, config=base.location.name, components=None)
    return open_source(path, replace(options, components=None) if options.config else of_base)


def _part(component: str, file: Source, name: str, provenance: Provenance) -> _Part:
    """A lone file's record names components as its pipeline did."""
    names = {name, component, ALONE} if name == main_component(file.kinds) else {name}
    is_unplaced = name == component == ALONE
    loras = [lora for lora in provenance.loras if is_unplaced or names & set(lora.get("components", [ALONE]))]
    return _Part(component, file.models[name], provenance.recipe, loras)


def _as_calibrated(pair: Pair, part: _Part) -> Pair:
    """Other tools' layouts do not say which layers GPTQ rounded. The recipe of dqc's export says that some may be."""
    if is_quantized_by_dqc(part.stored.config) or not _asks_for_gptq(part.recipe) or not pair.format.is_quantized:
        return pair
    return replace(pair, format=replace(pair.format, allowance=GPTQ_ALLOWANCE))


def _asks_for_gptq(recipe: object) -> bool:
    return isinstance(recipe, Mapping) and (recipe.get("gptq") is True or any(map(_asks_for_gptq, recipe.values())))


def _judge(pair: Pair, component: str, lacks_a_lora: bool, advance: progress.Advance) -> LayerAudit:
    measured = measure(pair, advance)
    finding = None if measured.is_explained(pair.format) else diagnose(pair, measured)
    return LayerAudit(
        name=qualified(component, pair.name),
        format=pair.format.label,
        error=measured.relative(measured.error) if measured.is_finite else None,
        expected=measured.relative(measured.expected),
        finding=finding,
        is_excused=lacks_a_lora and finding is not None and finding.cause in _LIKE_A_LORA,
    )


def _checksum_of(record: dict[str, Any]) -> object:
    return record.get("sha256")


def _about_absent_lora(record: dict[str, Any]) -> str:
    file, scale = record.get("file"), record.get("scale")
    return (
        f"It records the LoRA {file} at {scale}, so changes that a LoRA could make are not counted as faults. "
        f"To check those layers too, pass --lora {file}:{scale}."
    )
