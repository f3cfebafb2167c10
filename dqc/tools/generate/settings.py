"""What made a file, for its metadata. Pictures get posted, so it holds no local path."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dqc import __version__
from dqc.checkpoint.replacements import name_for_records
from dqc.generation.pictures import PICTURE_NAMES
from dqc.generation.sampling import Sample, Sampling
from dqc.io.public import public_value
from dqc.io.text import StrPath
from dqc.loading.dtypes import dtypes_text
from dqc.loading.load_plan import LoadPlan
from dqc.tools.runs.options import SamplingOptions


@dataclass(frozen=True)
class Settings:
    # What all of a run's samples share.
    shared: dict[str, Any]
    arguments: dict[str, Any]

    @classmethod
    def of(cls, model: StrPath, load_plan: LoadPlan, sampling: Sampling, options: SamplingOptions) -> Settings:
        location = load_plan.source.location
        shared = {
            "dqc": __version__,
            "model": name_for_records(model),
            "revision": location.root.name if location.is_hub else None,
            "variant": location.options.variant,
            "workflow": location.options.workflow,
            "config": location.options.config and name_for_records(location.options.config),
            **load_plan.provenance.model_dump(exclude={"base_model"}),
            "dtype": dtypes_text(load_plan.dtype),
            "scheduler": options.scheduler or (sampling.scheduler and sampling.scheduler[0].__name__),
            "steps": sampling.pipeline.step_count(sampling.arguments),
        }
        return cls({key: value for key, value in shared.items() if value}, _public(options.arguments or {}))

    def note_for(self, sample: Sample) -> str:
        """JSON, in ASCII, which every format's metadata can hold."""
        arguments = self.arguments | _public(sample.arguments)
        return json.dumps({"prompt": sample.prompt, "seed": sample.seed, "arguments": arguments, **self.shared})


def _public(arguments: Mapping[str, Any]) -> dict[str, Any]:
    def public(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [public(name, item) for item in value]
        if name.endswith(PICTURE_NAMES) and isinstance(value, str | os.PathLike):
            return os.path.basename(value)
        return value if "prompt" in name else public_value(value)

    return {name: public(name, value) for name, value in arguments.items()}
