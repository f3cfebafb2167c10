"""Turn what the user named into models that can be loaded, before any picture is made."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dqc.checkpoint.single_file import open_source
from dqc.checkpoint.source import Source
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.loading.load_plan import LoadPlan
from dqc.loading.to_memory import ready_to_stream
from dqc.planning import structure
from dqc.planning.recipe import METHOD_NAMES, RECIPE_SUFFIXES, Recipe, RecipeLike

REFERENCE = "reference"
Candidates = Sequence[RecipeLike] | Mapping[str, RecipeLike] | str


@dataclass(frozen=True)
class Candidate:
    name: str
    source: Source
    recipe: Recipe | None

    def load_plan(self, dtype: torch.dtype, device: torch.device, offload: Offload = Offload.AUTO) -> LoadPlan:
        return ready_to_stream(LoadPlan.of(self.source, self.recipe, dtype), device, offload)


def resolve(candidates: Candidates, reference: Source) -> list[Candidate]:
    if isinstance(candidates, Mapping) and "method" not in candidates:
        return [replace(_resolve(given, reference), name=name) for name, given in candidates.items()]
    given = [candidates] if isinstance(candidates, str | os.PathLike | Mapping | Recipe) else candidates
    if not given:
        raise DqcError("There is nothing to compare with. Name a method, a recipe file or a checkpoint folder.")
    seen: Counter[str] = Counter([REFERENCE])
    result = []
    for candidate in (_resolve(one, reference) for one in given):
        seen[candidate.name] += 1
        count = seen[candidate.name]
        result.append(candidate if count == 1 else replace(candidate, name=f"{candidate.name} ({count})"))
    return result


def _resolve(given: RecipeLike, reference: Source) -> Candidate:
    if not isinstance(given, str | os.PathLike):
        recipe = Recipe.of(given)
        return Candidate(recipe.spec.label if recipe.spec else recipe.method, reference, recipe)
    name, path = str(given), Path(given).expanduser()
    if path.suffix.lower() == ".safetensors":
        single = open_source(path, replace(reference.location.options, config=reference.location.name))
        return Candidate(name, _fitted(name, single, reference), None)
    is_word = isinstance(given, str) and "/" not in name and not name.lower().endswith(RECIPE_SUFFIXES)
    # A method's name means the method; a folder of that name is written ./int8.
    is_method = is_word and name.lower() in METHOD_NAMES
    if is_method or (not path.is_dir() and (is_word or path.is_file() or name.lower().endswith(RECIPE_SUFFIXES))):
        return Candidate(name, reference, Recipe.of(given))
    return Candidate(name, _fitted(name, Source.open(given), reference), None)


def _fitted(name: str, checkpoint: Source, reference: Source) -> Source:
    """A checkpoint of one model takes that model's place in the reference's pipeline."""
    if checkpoint.pipeline_index is not None:
        ours, theirs = ((source.pipeline_index or {})["_class_name"] for source in (reference, checkpoint))
        if ours != theirs:
            raise DqcError(f"{name} is a {theirs}, but the reference is a {ours}. Compare it with its own original.")
        return checkpoint
    model = checkpoint.models[structure.ALONE]
    places = [place for place, stored in reference.models.items() if stored.model_class is model.model_class]
    if len(places) != 1:
        raise DqcError(
            f"{name} is a lone {model.model_class.__name__}, and the reference has {len(places)} of those. "
            "Quantize the whole pipeline, and compare that."
        )
    return replace(reference, models=reference.models | {places[0]: model})
