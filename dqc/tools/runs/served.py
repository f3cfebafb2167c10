"""A running server as a candidate. Nothing is known of it but the pictures that it returns."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any, NoReturn

from dqc.checkpoint.manifest import Provenance
from dqc.errors import DqcError
from dqc.generation.frames import colours_and_alpha
from dqc.generation.media import Media
from dqc.generation.sampling import Sample, Sampling
from dqc.io import progress
from dqc.io.words import Offload
from dqc.plan import Plan
from dqc.tools.runs.base import Conditions, Description, Model
from dqc.tools.runs.image_api import ImageApi
from dqc.tools.runs.model_run import Job, ModelRun
from dqc.tools.runs.store import Facts

# A pipeline's arguments that the route takes under the same names. It would ignore any other without a word.
FIELDS = ("prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale")
SIZES = ("height", "width")


@dataclass(frozen=True)
class ServedModel(Model):
    api: ImageApi
    # The server may be started anew with other weights, so its pictures serve one run only.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    def describe(self) -> Description:
        return Description(self.identity, pipeline_name="", classes={}, dtypes={})

    def provenance(self) -> Provenance:
        return Provenance()

    def adjusted(self, conditions: Conditions) -> Conditions:
        _require_askable(self.name, conditions.sampling)
        return replace(conditions, compile=False, probes=0)

    def plan(self, conditions: Conditions) -> Plan:
        self.api.require_running()
        return Plan((), ())

    def _refuse(self, *unused: Any, **unused_keys: Any) -> NoReturn:
        raise DqcError(f"{self.name} is a server, whose model dqc cannot open. It can only be a candidate.")

    sampling = scheduler_config = single_file_options = component = with_component = _refuse
    open = open_components = weight_reader = _refuse


@dataclass
class ServedRun(ModelRun):
    model: ServedModel
    # Of this rank's requests.
    latencies: list[float] = field(default_factory=list)

    @cached_property
    def key(self) -> str:
        return self.model.identity

    @property
    def latency(self) -> float:
        return median(self.latencies)

    def run(self, samples: Sequence[Sample]) -> None:
        with progress.task(f"Asking {self.model.name}", len(samples)) as advance:
            for sample in samples:
                self._ask_for(sample)
                advance(1)

    def _ask_for(self, sample: Sample) -> None:
        assert self.reference is not None
        count, height, width, _ = self.reference.record(Job.EAGER, sample).output().frames.shape
        if count != 1:
            raise DqcError(_one_picture_only(self.model.name, self.conditions.sampling))
        start = time.perf_counter()
        pixels = self.model.api.picture(_fields_of(sample, self.conditions.sampling), width, height)
        self.latencies.append(time.perf_counter() - start)
        unknown: dict[str, Any] = {"peak_memory_bytes": 0, "compile_seconds": 0, "graphs": 0, "speed_notes": []}
        facts = Facts(seconds=self.latencies[-1], fallbacks={}, kernels={}, offload=Offload.NONE, **unknown)
        self.record(Job.EAGER, sample).write(Media(*colours_and_alpha([pixels].__iter__)), facts, ())


def _fields_of(sample: Sample, sampling: Sampling) -> dict[str, Any]:
    """Defaults are sent too, since a server has its own: vLLM-Omni guides FLUX by 1, and diffusers by 3.5."""
    defaults = {name: argument.default for name, argument in sampling.pipeline.arguments.items()}
    arguments = defaults | sampling.call_arguments(sample)
    fields = {name: arguments[name] for name in FIELDS if arguments.get(name) is not None}
    # The reference draws its noise on the CPU, and a GPU would draw other noise from the same seed.
    return fields | {"seed": sample.seed, "generator_device": "cpu"}


def _require_askable(name: str, sampling: Sampling) -> None:
    if sampling.pipeline.condition != "prompt" or "num_frames" in sampling.pipeline.arguments:
        raise DqcError(_one_picture_only(name, sampling))
    if sampling.is_scheduler_named:
        raise DqcError(f"{name} is a server, and keeps its own scheduler. Leave --scheduler out.")
    given = {*sampling.arguments, *(argument for sample in sampling.samples for argument in sample.arguments)}
    if others := sorted(given - {*FIELDS, *SIZES}):
        raise DqcError(
            f"{name} is a server, and cannot be given {others[0]}. Leave that out. "
            f"It takes: {', '.join((*FIELDS[1:], *SIZES))}."
        )


def _one_picture_only(name: str, sampling: Sampling) -> str:
    return (
        f"dqc asks {name} for one picture from a prompt, which is not what {sampling.pipeline.name} makes. "
        "Save both sides' outputs, and compare the folders."
    )
