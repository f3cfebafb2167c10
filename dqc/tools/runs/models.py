"""The two kinds of model that can be run, and the only calls that load one."""

from __future__ import annotations

import copy
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dqc import api
from dqc.checkpoint import stored_model
from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.location import HubOptions
from dqc.checkpoint.lora import Loras, read_changes
from dqc.checkpoint.manifest import Provenance
from dqc.checkpoint.provenance import provenance_of_live, provenance_of_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.tensor_files import HeldTensor, ReadableTensor
from dqc.errors import DqcError
from dqc.generation.offload import Offload, offload_model
from dqc.generation.sampling import Sampling
from dqc.io.cache import Cache
from dqc.loading.casts import cast_between_components
from dqc.loading.dtypes import dtype_of, resolve_dtypes
from dqc.loading.in_place import quantize_in_place
from dqc.loading.load_plan import LoadPlan, skeleton
from dqc.loading.stream import Stream
from dqc.loading.to_memory import fill, load_into_memory, ready_to_stream
from dqc.models.components import ALONE, denoisers_of, kinds_of, main_component, models_of
from dqc.models.pipeline_info import workflow_of
from dqc.plan import Plan
from dqc.planning import convert
from dqc.tools.runs.base import Conditions, Description, Model
from dqc.tools.runs.pipeline_copy import copy_sharing_weights, require_quantized_layers_to_run, without_adapters

# The attributes that LoRA adapters, diffusers' hooks and IP-Adapters leave on modules.
ADDITIONS = ("base_layer", "_diffusers_hook", "to_k_ip")


@dataclass(frozen=True)
class StoredModel(Model):
    source: Source
    lora: Loras | None = None
    # That of a lone model which was put into `source`.
    recorded: Provenance | None = None
    # With such a model: each component's, as if the two had been loaded apart.
    dtypes: dict[str, torch.dtype] | None = None

    def describe(self) -> Description:
        source = self.source
        return Description(
            key=(source_key(source), lora_key(self.lora)),
            pipeline_name=(source.pipeline_index or {}).get("_class_name", ""),
            classes={name: model.model_class for name, model in source.models.items()},
            dtypes=self.dtypes or _dtypes_as_loaded(source),
            folders=(source.location.folder, *(model.origin for model in source.models.values())),
            notes=source.notes if self.recipe is None else (),
            workflow=workflow_of(source.pipeline_index),
        )

    def provenance(self) -> Provenance:
        return self.recorded or provenance_of_source(self.source, self.lora)

    def sampling(self, **options: Any) -> Sampling:
        return Sampling.of(self.source, **options)

    def scheduler_config(self) -> Mapping[str, Any]:
        return self.source.scheduler_config() if "scheduler" in self.source.accessories else {}

    def single_file_options(self) -> HubOptions:
        location = self.source.location
        return replace(location.options, config=location.name, components=None, needs_pipeline=False)

    def component(self, name: str) -> stored_model.StoredModel:
        return self.source.models[name]

    def with_component(self, name: str, component: str, checkpoint: Source) -> Model:
        source = replace(self.source, models=self.source.models | {component: checkpoint.models[ALONE]})
        dtypes = self.describe().dtypes | {component: _dtypes_as_loaded(checkpoint)[ALONE]}
        recorded = _joined([*filter(None, [self.recorded]), provenance_of_source(checkpoint)])
        return StoredModel(name, source, recorded=recorded, dtypes=dtypes)

    def plan(self, conditions: Conditions) -> Plan:
        return self._load_plan(conditions).plan

    def draft_plan(self, conditions: Conditions) -> Plan:
        return LoadPlan.of(self.source, self.recipe, conditions.dtypes).plan

    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any:
        """From the stored weights, as `dqc quantize` does, so that a method scores the same as its checkpoint."""
        load_plan = self._load_plan(conditions)
        return load_into_memory(load_plan, conditions.device, conditions.pin, round_first=False, offload=offload)

    def open_components(self, names: Iterable[str], conditions: Conditions, offload: Offload) -> dict[str, nn.Module]:
        device, streams, models = conditions.device, self._load_plan(conditions).streams, {}
        for name in names:
            convert.choose_backends(streams[name].model, (), device)
            models[name] = fill(name, streams[name], device, round_first=False, home=offload.home(device))
            if offload != Offload.NONE:
                offload_model(models[name], device)
        return models

    def weight_reader(self, component: str) -> Callable[[str], Tensor | None]:
        if (model := self.source.models.get(component)) is None:
            return lambda name: None
        changes = read_changes(self.lora, self.source).get(component)
        stored = Stream.match(skeleton(model, model.dtype), model, changes).stored
        return lambda name: found.read(0, found.numel).view(found.shape) if (found := stored.get(name)) else None

    def _load_plan(self, conditions: Conditions) -> LoadPlan:
        load_plan = LoadPlan.of(self.source, self.recipe, conditions.dtypes, self.lora)
        return ready_to_stream(load_plan, conditions.device, conditions.offload)


@dataclass(frozen=True)
class LiveModel(Model):
    """A pipeline in memory, which is run as it is, with its hooks, caches and adapters, and is never changed.

    What must differ from it is a copy that shares its weights.
    """

    pipe: Any
    # Component -> the checkpoint that takes its place.
    replacements: Mapping[str, Model] = field(default_factory=dict)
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

    def describe(self) -> Description:
        modules = (module for model in denoisers_of(self.pipe).values() for module in model.modules())
        live = Description(
            key=self.identity,
            pipeline_name=type(self.pipe).__name__,
            classes={name: type(model) for name, model in models_of(self.pipe).items()},
            dtypes=self.dtypes,
            device=self.device,
            has_additions=any(hasattr(module, name) for module in modules for name in ADDITIONS),
            workflow=workflow_of(self.pipe.config),
        )
        for component, checkpoint in self.replacements.items():
            stored = checkpoint.describe()
            key, dtypes = (live.key, component, stored.key), live.dtypes | {component: stored.dtypes[ALONE]}
            folders, notes = (*live.folders, *stored.folders), (*live.notes, *stored.notes)
            live = replace(live, key=key, dtypes=dtypes, folders=folders, notes=notes)
        return live

    def provenance(self) -> Provenance:
        records = [checkpoint.provenance() for checkpoint in self.replacements.values()]
        return _joined(records) if records else provenance_of_live(self.pipe)

    def sampling(self, **options: Any) -> Sampling:
        return Sampling.of_live(self.pipe, **options)

    def scheduler_config(self) -> Mapping[str, Any]:
        return getattr(getattr(self.pipe, "scheduler", None), "config", {})

    def single_file_options(self) -> HubOptions:
        models: dict[str, Any] = models_of(self.pipe)
        models[main_component(kinds_of(models))].save_config(folder := Path(self.scratch.name, "denoiser"))
        return HubOptions(config=folder)

    def component(self, name: str) -> stored_model.StoredModel:
        model: Any = models_of(self.pipe)[name]
        state = model.state_dict().items()
        tensors: dict[str, ReadableTensor] = {key: HeldTensor.of(Path(), tensor) for key, tensor in state}
        return stored_model.StoredModel(type(model), Path(), dict(model.config), None, tensors)

    def with_component(self, name: str, component: str, checkpoint: Source) -> Model:
        return replace(self, name=name, replacements={**self.replacements, component: StoredModel(name, checkpoint)})

    def adjusted(self, conditions: Conditions) -> Conditions:
        if conditions.offload.kind in (Offload.MODEL, Offload.BLOCK):
            raise DqcError("A live pipeline is run as it is. Offload it yourself, and leave offload= out.")
        if not self.is_taken_as_it_is:
            return replace(super().adjusted(conditions), offload=Offload.NONE)
        sampling = conditions.sampling.for_live(self.pipe)
        # Latents can be compared step by step only on the same schedule.
        probes = conditions.probes if _schedule(sampling) == _schedule(conditions.sampling) else 0
        dtypes = self.describe().each_dtype(None)
        return Conditions(sampling, self.device, *dtypes, conditions.pin, Offload.NONE, probes=probes)

    def plan(self, conditions: Conditions) -> Plan:
        return api.plan_of(self.open(replace(conditions, compile=False)))

    def open(self, conditions: Conditions, offload: Offload = Offload.NONE) -> Any:
        wanted = {name: dtype_of(conditions.dtypes, name) for name in self.dtypes}
        is_moved = (conditions.device, wanted) != (self.device, self.dtypes)
        pipe = (
            copy_sharing_weights(self.pipe) if self.recipe or conditions.compile or is_moved else copy.copy(self.pipe)
        )
        for name, checkpoint in self.replacements.items():
            setattr(pipe, name, checkpoint.open(replace(conditions, dtype=wanted[name], other_dtypes={})))
        for name, dtype in wanted.items() if is_moved else ():
            # Only where it differs, since a cast would also round the parts that a model keeps in FP32.
            model = getattr(pipe, name)
            model.to(conditions.device, *[dtype] * (dtype != model.dtype))
        if wanted != self.dtypes:
            cast_between_components(pipe)
        if self.recipe:
            with without_adapters(pipe):
                quantize_in_place(pipe, self.recipe, conditions.pin, None, Cache(Path(self.scratch.name)))
            require_quantized_layers_to_run(pipe)
        return pipe

    def open_components(self, names: Iterable[str], conditions: Conditions, offload: Offload) -> dict[str, nn.Module]:
        return models_of(self.open(conditions))

    def weight_reader(self, component: str) -> Callable[[str], Tensor | None]:
        model = models_of(self.pipe).get(component, nn.Module())
        return {name: weight for name, weight in model.named_parameters() if not weight.is_meta}.get


def _joined(records: list[Provenance]) -> Provenance:
    """Of a candidate's files. Each file of one export lists all its LoRAs."""
    first, loras = records[0], list(records[0].loras)
    for lora in (lora for record in records[1:] for lora in record.loras):
        if lora not in loras:
            loras.append(lora)
    return first.model_copy(update={"loras": loras})


def _dtypes_as_loaded(source: Source) -> dict[str, torch.dtype]:
    dtypes = resolve_dtypes(None, source)
    return {name: dtype_of(dtypes, name) for name in source.models}


def _schedule(sampling: Sampling) -> Any:
    scheduler = sampling.new_scheduler()
    return scheduler and (type(scheduler), {k: v for k, v in scheduler.config.items() if not k.startswith("_")})
