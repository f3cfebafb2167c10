"""The content of report.json. Fields may be added; none is renamed or removed without a new schema number."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dqc.errors import DqcError
from dqc.io.text import StrPath, read_json_object
from dqc.tools.metrics.base import Metric
from dqc.tools.metrics.scores import Gates, PairScore, Scores
from dqc.tools.metrics.statistics import Summary
from dqc.tools.metrics.tensors import LayerError, TensorError

SCHEMA = 1
REPORT_JSON = "report.json"
Document = TypeVar("Document", bound=BaseModel)


class LpipsSetup(BaseModel):
    network: str
    # None: at full size.
    size: int | None


class SampleReport(PairScore):
    prompt: str | None
    seed: int | None
    # Relative to the report's folder. Of a video, the worst frame; of sound alone, the spectrogram.
    image: str
    reference_image: str
    clip: str | None = None
    reference_clip: str | None = None
    spectrogram: str | None = None
    reference_spectrogram: str | None = None
    # Small copies of the pictures that the pipeline was given.
    inputs: list[str] = Field(default_factory=list)


class Run(BaseModel):
    """One run: a model, eager or compiled."""

    # The median for one sample, after warm-up.
    seconds: float
    # The medians of its parts: "text encoders", "denoiser" and "decoder", of those that the pipeline has.
    stage_seconds: dict[str, float] = {}
    peak_memory_bytes: int
    compile_seconds: float
    graphs: int
    # Block class -> why it ran eagerly in a compiled run.
    fallbacks: dict[str, str] = {}
    # Kernel -> the number of layers that it ran.
    kernels: dict[str, int]
    # "model" or "block" if weights moved on and off the card, which `seconds` then includes.
    offload: str = "none"


class Trajectory(BaseModel):
    """The latents' error after each step. None marks a step with NaN or Inf."""

    free_running: list[TensorError | None]
    # With the reference's latents as the input of every step.
    forced: list[TensorError | None]


class ModelReport(BaseModel):
    # In memory.
    weight_bytes: int | None = None
    # Of the whole pipeline's weight files; of a recipe, of those that it would write.
    disk_bytes: int | None = None
    eager: Run | None = None
    compiled: Run | None = None
    # The compiled run against the same model's eager run.
    compile_drift: Scores | None = None
    failures: list[str] = []


class ReferenceReport(ModelReport):
    # One for each of its models, as a candidate has one.
    weights_keys: list[str] = []
    against_itself: Scores | None = None
    against_other_seed: Scores | None = None


class CandidateReport(Scores, ModelReport):
    """Its own scores are the total: the candidate as it would be served, against the eager reference."""

    name: str
    passed: bool
    # Over the eager reference. None after a NaN or a blank output.
    speedup: float | None = None
    # Compiled, over the compiled reference: the gain from quantizing alone.
    speedup_over_compiled: float | None = None
    recipe: dict[str, Any] | None = None
    dtype: str | None = None
    # Of its own files, if it takes the rest of the pipeline from the reference.
    file_bytes: int | None = None
    # Tells these weights from all others, on any machine. None for a live pipeline or a server.
    weights_key: str | None = None
    # How many samples are past a gate's limit, whether or not the gate is met. None without a gate.
    over_limit: int | None = None
    # The eager candidate against the eager reference.
    quantization_error: Scores | None = None
    trajectory: Trajectory | None = None
    layers: list[LayerError] = []
    samples: list[SampleReport]


class PairedComparison(BaseModel):
    first: str
    second: str
    metric: str
    # First minus second, sample by sample.
    difference: Summary
    winner: str | None


class Report(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    schema_version: Literal[1] = Field(default=1, alias="schema")
    passed: bool
    model: str
    dtype: str | None = None
    gates: Gates
    # The pipeline's arguments that are numbers, and the scheduler if one was named.
    settings: dict[str, bool | int | float | str] = {}
    lpips: LpipsSetup | None = None
    notes: list[str] = []
    # What puts the result in doubt.
    warnings: list[str] = []
    environment: dict[str, str]
    command: str
    reference: ReferenceReport
    duels: list[PairedComparison]
    candidates: list[CandidateReport]
    # The pictures that were written beside it.
    files: list[str] = []
    # File -> its XXH3-128. A later report replaces only files that still have theirs.
    checksums: dict[str, str] = {}

    @property
    def headline(self) -> Metric:
        return self.candidates[0].headline

    @classmethod
    def load(cls, path: StrPath) -> Report:
        """Open a report.json, or the folder that holds one."""
        return read_report(cls, Path(path, REPORT_JSON) if Path(path).is_dir() else Path(path))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def read_report(kind: type[Document], file: Path) -> Document:
    document = read_json_object(file, is_bounded=False)
    if document.get("schema") != SCHEMA:
        raise DqcError(f"{file} has schema {document.get('schema')}; this dqc reads {SCHEMA}. Upgrade dqc.")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise DqcError(f"{file} is damaged at {error.errors()[0]['loc']}. Run its command again.") from error
