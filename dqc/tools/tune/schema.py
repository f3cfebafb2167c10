"""What `tune` found. Fields may be added; none is renamed or removed without a new schema number."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dqc.io.text import StrPath
from dqc.planning.recipe import Recipe
from dqc.tools.report.schema import Gates, LpipsSetup, Scores, read_report


class Point(Scores):
    """One recipe, scored on one set of samples."""

    weight_bytes: int
    raised_layers: int
    samples: int
    # The gates that it missed, and its NaN or blank outputs.
    failures: list[str]


class RaisedLayer(BaseModel):
    name: str
    before: str
    after: str
    added_bytes: int
    # Of the error that all layers together cause in the denoiser's output under the base recipe.
    share_before: float
    share_after: float


class Tuning(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(default=1, alias="schema")
    passed: bool
    failures: list[str]
    model: str
    recipe: Recipe
    gates: Gates
    max_bytes: int | None
    reference_bytes: int
    # The recipe and the base recipe, on samples that the search never saw.
    confirmed: Point
    base: Point
    # Every recipe that the search scored, on its own samples, from the smallest up.
    frontier: list[Point]
    # In the order that they were raised.
    raised: list[RaisedLayer]
    lpips: LpipsSetup | None
    notes: list[str]
    seconds: float
    environment: dict[str, str]
    command: str

    @classmethod
    def load(cls, path: StrPath) -> Tuning:
        """Open the .report.json beside a tuned recipe."""
        return read_report(cls, Path(path))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"recipe": self.recipe.to_dict()}
