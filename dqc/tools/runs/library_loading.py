"""A candidate some of whose models are loaded by the library that wrote them. dqc loads the rest."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from dqc.checkpoint.library_models import LibraryModel
from dqc.generation.offload import Offload
from dqc.loading.dtypes import dtype_of
from dqc.loading.to_memory import load_into_memory
from dqc.tools.runs.base import Conditions, Model
from dqc.tools.runs.models import LiveModel, StoredModel


@dataclass(frozen=True)
class LibraryCandidate(StoredModel):
    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any:
        device, load_plan = conditions.device, self._load_plan(conditions)
        loaded = {
            name: stored.load(dtype_of(load_plan.dtype, name), device, offload.home(device))
            for name, stored in self.source.models.items()
            if isinstance(stored, LibraryModel)
        }
        return load_into_memory(load_plan, device, conditions.pin, False, offload, received=loaded)


def with_libraries(candidate: Model) -> Model:
    """The same candidate, able to open whichever of its models are another library's."""
    if isinstance(candidate, LiveModel):
        parts = {name: with_libraries(part) for name, part in candidate.replacements.items()}
        return replace(candidate, replacements=parts)
    assert isinstance(candidate, StoredModel)
    if not any(isinstance(stored, LibraryModel) for stored in candidate.source.models.values()):
        return candidate
    return LibraryCandidate(**{field.name: getattr(candidate, field.name) for field in fields(candidate)})
