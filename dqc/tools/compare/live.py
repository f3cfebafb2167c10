"""A pipeline in memory as a reference or a candidate: run as it is, with its hooks, caches and adapters."""

from __future__ import annotations

import copy
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dqc import api
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.provenance import provenance_of_live
from dqc.errors import DqcError
from dqc.generation.offload import Offload
from dqc.generation.sampling import Sampling
from dqc.io.cache import Cache
from dqc.loading.casts import cast_between_components
from dqc.loading.dtypes import dtype_of
from dqc.loading.in_place import quantize_in_place
from dqc.models.components import denoisers_of, kinds_of, main_component, models_of
from dqc.plan import Plan
from dqc.planning.recipe import Recipe
from dqc.tools.compare.conditions import Conditions
from dqc.tools.compare.pipeline_copy import copy_sharing_weights, require_quantized_layers_to_run, without_adapters

if TYPE_CHECKING:
    from dqc.tools.compare.candidates import Candidate


def is_pipeline(thing: object) -> bool:
    return callable(thing) and isinstance(getattr(thing, "components", None), dict)


@dataclass(frozen=True)
class LiveCandidate:
    """The caller's pipeline is never changed. What must differ from it is a copy that shares its weights."""

    name: str
    pipe: Any
    recipe: Recipe | None = None
    # A component, and the checkpoint that takes its place.
    replacement: tuple[str, Candidate] | None = None
    # A pipeline that was passed as a candidate keeps its own device, dtype and scheduler, and is not compiled.
    is_taken_as_it_is: bool = False
    # Nothing on disk can say what a live model holds, so its work is shared within one run only.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    scratch: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    @property
    def device(self) -> torch.device:
        """Where it computes, which under offloading is not where its weights rest."""
        return self.pipe._execution_device

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        models = models_of(self.pipe).items()
        return {name: dtype for name, model in models if (dtype := getattr(model, "dtype", None))}

    @property
    def key(self) -> Any:
        return self.identity, self.replacement and self.replacement[1].key

    @property
    def provenance(self) -> Provenance:
        return self.replacement[1].provenance if self.replacement else provenance_of_live(self.pipe)

    @property
    def has_additions(self) -> bool:
        """Whether its denoisers have adapters or hooks, which a checkpoint does not bring with it."""
        denoisers = denoisers_of(self.pipe).values()
        modules = (module for model in denoisers for module in model.modules())
        return any(hasattr(m, "base_layer") or hasattr(m, "_diffusers_hook") or hasattr(m, "to_k_ip") for m in modules)

    @property
    def scheduler_config(self) -> Mapping[str, Any]:
        return getattr(getattr(self.pipe, "scheduler", None), "config", {})

    @property
    def notes(self) -> Sequence[str]:
        return self.replacement[1].notes if self.replacement else ()

    def with_recipe(self, name: str, recipe: Recipe) -> LiveCandidate:
        return replace(self, name=name, recipe=recipe)

    def adjusted(self, conditions: Conditions) -> Conditions:
        if conditions.offload in (Offload.MODEL, Offload.BLOCK):
            raise DqcError("A live pipeline is run as it is. Offload it yourself, and leave offload= out.")
        conditions = replace(conditions, offload=Offload.NONE)
        if not self.is_taken_as_it_is:
            return conditions
        own, shared = conditions.sampling.for_live(self.pipe), conditions.sampling
        # Latents can be compared step by step only on the same schedule.
        probes = conditions.probes if _schedule(own) == _schedule(shared) else 0
        conditions = replace(conditions, sampling=own, device=self.device, compile=False, probes=probes)
        return replace(
            conditions, dtype=self.dtypes[main_component(kinds_of(models_of(self.pipe)))], other_dtypes=self.dtypes
        )

    def configs(self) -> HubOptions:
        """For opening a single file as a version of this pipeline's denoiser."""
        models: dict[str, Any] = models_of(self.pipe)
        models[main_component(kinds_of(models))].save_config(folder := Path(self.scratch.name, "denoiser"))
        return HubOptions(config=folder)

    def plan(self, conditions: Conditions) -> Plan:
        return api.plan_of(self.open(replace(conditions, compile=False)))

    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any:
        wanted = {name: dtype_of(conditions.dtypes, name) for name in self.dtypes}
        is_moved = (conditions.device, wanted) != (self.device, self.dtypes)
        pipe = (
            copy_sharing_weights(self.pipe) if self.recipe or conditions.compile or is_moved else copy.copy(self.pipe)
        )
        for name, dtype in wanted.items() if is_moved else ():
            # Only where it differs, since a cast would also round the parts that a model keeps in FP32.
            getattr(pipe, name).to(conditions.device, *[dtype] * (dtype != self.dtypes[name]))
        if wanted != self.dtypes:
            cast_between_components(pipe)
        if self.replacement:
            name, checkpoint = self.replacement
            setattr(pipe, name, checkpoint.open(replace(conditions, dtype=wanted[name], other_dtypes={})))
        if self.recipe:
            with without_adapters(pipe):
                quantize_in_place(pipe, self.recipe, conditions.pin, None, Cache(Path(self.scratch.name)))
            require_quantized_layers_to_run(pipe)
        return pipe

    def weight_reader(self, component: str) -> Callable[[str], Tensor | None]:
        model = models_of(self.pipe).get(component, nn.Module())
        return {name: weight for name, weight in model.named_parameters() if not weight.is_meta}.get


def _schedule(sampling: Sampling) -> Any:
    scheduler = sampling.new_scheduler()
    return scheduler and (type(scheduler), {k: v for k, v in scheduler.config.items() if not k.startswith("_")})
