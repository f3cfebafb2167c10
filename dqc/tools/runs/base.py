"""What a run asks of a model, whether that is on disk or in memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.generation.sampling import Sample, Sampling
from dqc.io.words import Offload
from dqc.loading.dtypes import DEFAULT, Dtypes, DtypesLike, dtypes_text, parse_dtypes
from dqc.models.components import kinds_of, main_component
from dqc.plan import Plan
from dqc.planning.recipe import Recipe


@dataclass(frozen=True)
class Conditions:
    """What is the same for every model in a comparison or a tuning."""

    sampling: Sampling
    device: torch.device
    # The denoiser's, and that of every component but those in `other_dtypes`.
    dtype: torch.dtype
    other_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    pin: tuple[str, ...] = ()
    offload: Offload = Offload.AUTO
    compile: bool = False
    compile_fallback: bool = False
    # The first samples also get trajectories and baselines.
    probes: int = 0
    # What the user named. Every other component runs as `dqc.load` would give it.
    asked_dtype: DtypesLike | None = None

    @property
    def dtypes(self) -> Dtypes:
        return {**self.other_dtypes, DEFAULT: self.dtype} if self.other_dtypes else self.dtype

    @property
    def dtypes_text(self) -> str:
        return dtypes_text(self.dtypes)

    def is_probe(self, sample: Sample) -> bool:
        return sample.index < self.probes


@dataclass(frozen=True)
class Description:
    """What is known of a model before it is loaded."""

    # Equal for models that make the same outputs, their recipes aside.
    key: Any
    pipeline_name: str
    # By component. The dtypes are those that it runs in unless others are asked for.
    classes: dict[str, type]
    dtypes: dict[str, torch.dtype]
    # Those that it reads, which no output may overlap.
    folders: tuple[Path, ...] = ()
    # What reading them changed, such as dequantizing a format that dqc does not run.
    notes: Sequence[str] = ()
    # Where it computes, if it is in memory.
    device: torch.device | None = None
    # Whether its denoisers have adapters or hooks, which a checkpoint does not bring with it.
    has_additions: bool = False
    # The only one that it was loaded for.
    workflow: str | None = None

    def each_dtype(self, asked: DtypesLike | None) -> tuple[torch.dtype, dict[str, torch.dtype]]:
        """The denoiser's, and those of the components that differ from it."""
        parsed = {} if asked is None else parse_dtypes(asked)
        named = parsed if isinstance(parsed, dict) else {DEFAULT: parsed}
        for name in named.keys() - {DEFAULT, *self.dtypes}:
            raise DqcError(f"The dtype names {name!r}, but the pipeline's models are: {', '.join(self.dtypes)}.")
        dtypes = {name: named.get(name) or named.get(DEFAULT, usual) for name, usual in self.dtypes.items()}
        main = dtypes[main_component(kinds_of(self.classes))]
        return main, {name: dtype for name, dtype in dtypes.items() if dtype != main}


@dataclass(frozen=True)
class Model(ABC):
    """A pipeline, with what is done to it as it is opened. Making one downloads and calibrates nothing."""

    name: str
    _: KW_ONLY
    recipe: Recipe | None = None

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def provenance(self) -> Provenance: ...

    @abstractmethod
    def sampling(self, **options: Any) -> Sampling:
        """Takes the prompts, and the fields of `SamplingOptions`."""

    @abstractmethod
    def scheduler_config(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def single_file_options(self) -> HubOptions:
        """For opening a single file as a version of its denoiser."""

    @abstractmethod
    def component(self, name: str) -> StoredModel:
        """Its class, config and tensors, with no LoRA."""

    @abstractmethod
    def with_component(self, name: str, component: str, checkpoint: Source) -> Model:
        """With a checkpoint of one model in that component's place."""

    @abstractmethod
    def plan(self, conditions: Conditions) -> Plan:
        """It downloads and calibrates, if `open` would."""

    @abstractmethod
    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any: ...

    @abstractmethod
    def open_components(self, names: Iterable[str], conditions: Conditions, offload: Offload) -> dict[str, nn.Module]:
        """Those at least, for their layers to be called one by one."""

    @abstractmethod
    def weight_reader(self, component: str) -> Callable[[str], Tensor | None]:
        """Reads one unquantized tensor at a time, by name."""

    def draft_plan(self, conditions: Conditions) -> Plan:
        """As cheaply as can be. Its bytes are the most that the layers can take."""
        return self.plan(conditions)

    def adjusted(self, conditions: Conditions) -> Conditions:
        """Those that it really runs under."""
        dtype, other_dtypes = self.describe().each_dtype(conditions.asked_dtype)
        return replace(conditions, dtype=dtype, other_dtypes=other_dtypes)

    def with_recipe(self, name: str, recipe: Recipe) -> Self:
        return replace(self, name=name, recipe=recipe)
