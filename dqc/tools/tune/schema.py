"""What `tune` found. Fields may be added; none is renamed or removed without a new schema number."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from dqc.io.text import StrPath
from dqc.io.words import Goal
from dqc.planning.recipe import Recipe
from dqc.tools.metrics.scores import Gates, Scores
from dqc.tools.report.schema import LpipsSetup, read_report

# The causes of speed, beside the speed-ups' keys.
COMPILING, WEIGHTS, DECODER = "compiling", "weights", "decoder"


class Point(Scores):
    """One recipe, scored on one set of samples."""

    weight_bytes: int
    raised_layers: int
    samples: int
    # The gates that it missed, and its NaN or blank outputs.
    failures: list[str]
    # How many samples are past a gate's limit. None without a gate.
    over_limit: int | None = None


class TimedPoint(Point):
    name: str
    computed_steps: int
    # For one whole sample, after a warm-up.
    seconds: float
    # Whether `seconds` includes moving weights on and off the card.
    offloaded: bool = False

    def point(self) -> Point:
        timing = type(self).model_fields.keys() - Point.model_fields.keys()
        return Point(**{name: value for name, value in self if name not in timing})


class Stage(TimedPoint):
    """The stage before it, with one thing added."""

    cause: str


class Speed(BaseModel):
    """All but `tried` is measured on samples that the search never saw."""

    reference: TimedPoint
    # From the eager reference to the recipe. There are none if nothing was faster.
    stages: list[Stage]
    # The reference with as many steps as the step cache computes.
    fewer_steps: TimedPoint | None
    tried: list[TimedPoint]
    # What was dropped for being no faster, and its speed over that of the same recipe without it.
    slower: dict[str, float]

    @property
    def result(self) -> TimedPoint:
        return self.stages[-1] if self.stages else self.reference

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        return self.reference.seconds / self.result.seconds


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
    # The recipe and the base recipe (for speed, the reference), on samples that the search never saw.
    confirmed: Point
    base: Point
    # Every recipe that the search scored, on its own samples.
    frontier: list[Point]
    # The layers that were promoted, in that order, then any that were demoted.
    raised: list[RaisedLayer]
    lpips: LpipsSetup | None = None
    notes: list[str]
    seconds: float
    environment: dict[str, str]
    command: str
    goal: Goal = Goal.SIZE
    speed: Speed | None = None
    # Of the report's two files. A later tuning replaces them only if they still have these.
    checksums: dict[str, str] = {}

    @classmethod
    def load(cls, path: StrPath) -> Tuning:
        """Open the .report.json beside a tuned recipe."""
        return read_report(cls, Path(path))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"recipe": self.recipe.to_dict()}
