"""What `dqc inspect --against --json` prints."""

from __future__ import annotations

from enum import StrEnum

from pydantic import BaseModel


class Cause(StrEnum):
    NOT_FINITE = "not finite"
    ROTATION = "rotation"
    SCALE = "scale"
    MERGE = "merge"
    UNRELATED = "unrelated"
    UNKNOWN = "unknown"


class Finding(BaseModel):
    cause: Cause
    # For people.
    text: str


class LayerAudit(BaseModel):
    name: str
    format: str
    # Both are shares of the base tensor's L2 norm. None: the file's values are not finite.
    error: float | None
    expected: float
    # None: the format explains the error.
    finding: Finding | None = None
    # The file records a LoRA that was not given, and that can account for the finding.
    is_excused: bool = False

    @property
    def is_faulty(self) -> bool:
        return self.finding is not None and not self.is_excused


class Audit(BaseModel):
    passed: bool
    layers: list[LayerAudit]
    notes: list[str]
