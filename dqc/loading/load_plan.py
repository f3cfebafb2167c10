"""A source and a recipe, worked out from configs and headers before a single weight is read."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from dqc.backends.hardware import best_device
from dqc.checkpoint import manifest
from dqc.checkpoint.fingerprint import lora_key, source_key
from dqc.checkpoint.foreign.export import Layout
from dqc.checkpoint.library_models import LibraryModel
from dqc.checkpoint.lora import Loras, ModelChanges, read_changes
from dqc.checkpoint.provenance import provenance_of_source
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.generation.schedulers import scheduler_of_source
from dqc.layers import replacement_for
from dqc.loading.choices import Choices
from dqc.loading.dtypes import Dtypes, dtype_of, resolve_dtypes
from dqc.loading.stream import Stream
from dqc.models import classes
from dqc.models.inventory import weighted_layers
from dqc.models.time_table import has_time_table
from dqc.plan import ComponentSize, Plan
from dqc.planning import convert
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe
from dqc.planning.selection import recipes_by_component, require_no_speedups
from dqc.rewrites.fold.installing import install_blank_fold
from dqc.speedups import apply_states

logger = logging.getLogger(__name__)
NO_CHANGE = Recipe(method="none")


@dataclass(frozen=True)
class LoadPlan:
    """Plain data. Downloading, folding and calibrating each replace a field, and decide nothing again."""

    source: Source
    dtype: Dtypes
    recipe: Recipe
    lora: Loras | None
    # None: dqc's own.
    layout: Layout | None
    # What the LoRAs do to each component.
    changes: dict[str, ModelChanges]
    choices: Choices
    # The skeletons that the choices were made on. A stream takes each over, which saves building it again.
    spares: dict[str, nn.Module]

    @classmethod
    def of(
        cls,
        source: Source,
        recipe: Recipe | None,
        dtype: Dtypes | None = None,
        lora: Loras | None = None,
        layout: Layout | None = None,
    ) -> LoadPlan:
        dtype, recipe = resolve_dtypes(dtype, source), recipe or NO_CHANGE
        recipes, changes = recipes_by_component(recipe, source.kinds), read_changes(lora, source)
        models = {
            name: skeleton(stored, dtype_of(dtype, name))
            for name, stored in source.models.items()
            if recipe != NO_CHANGE and name in (*source.denoisers, *recipe.components)
        }
        choices = Choices.of(recipe, recipes, models, partial(scheduler_of_source, source))
        if layout:
            choices = replace(choices, speedups=layout.amend_speedups(choices.speedups))
            _require_exportable(layout, choices, models, source)
            choices = choices.for_layout(layout, models)
        return cls(source, dtype, recipe, lora, layout, changes, choices, models)

    @property
    def changed(self) -> list[str]:
        """The denoisers, and whatever else changes or only dqc can read. Caches and peers hold just these."""
        names = {*self.source.denoisers, *self.choices.selection, *self.choices.speedups, *self.changes}
        read = {name: stored for name, stored in self.source.models.items() if not isinstance(stored, LibraryModel)}
        return [name for name, stored in read.items() if name in names or stored.needs_dqc]

    @cached_property
    def streams(self) -> dict[str, Stream]:
        """Of the changed components. Loading fills these very models."""
        return {name: self._new_stream(name) for name in self.changed}

    def stream(self, component: str) -> Stream:
        return self.streams[component] if component in self.changed else self._new_stream(component)

    def merged(self, component: str) -> Stream:
        """With its LoRAs, and as yet neither rewritten nor quantized."""
        stored = self.source.models[component]
        if component not in self.spares:
            self.spares[component] = skeleton(stored, dtype_of(self.dtype, component))
        return Stream.match(self.spares[component], stored, self.changes.get(component))

    def _new_stream(self, component: str) -> Stream:
        choices, stream = self.choices.bounded, self.merged(component)
        model = self.spares.pop(component)
        if folding := choices.foldings.get(component):
            stream = folding.applied_to(stream)
        stream = choices.applied_to(component, stream)
        apply_states(model, choices.speedups.get(component, {}))
        for name, layer in stream.to_quantize.items():
            convert.place(model, name, layer)
        return stream

    @property
    def plan(self) -> Plan:
        others = tuple(
            ComponentSize(name, stored.nbytes, stored.nbytes, self.source.kinds[name])
            for name, stored in self.source.models.items()
            if name not in self.streams
        )
        models = {name: stream.model for name, stream in self.streams.items()}
        plan = describe(models, self.choices.bounded.selection, others)
        notes = [*plan.notes, *self.source.notes]
        if self.choices.awaits_calibration:
            notes.append("Calibration keeps each technique only where it helps, so the sizes may come out smaller.")
        return replace(plan, notes=tuple(notes))

    @property
    def provenance(self) -> manifest.Provenance:
        provenance = provenance_of_source(self.source, self.lora)
        if self.recipe == NO_CHANGE:
            return provenance
        return provenance.model_copy(update={"recipe": self.recipe.to_dict()})

    @property
    def input_paths(self) -> list[Path]:
        return [self.source.location.folder, *(stored.origin for stored in self.source.models.values())]

    @property
    def input_key(self) -> tuple[str, str]:
        return source_key(self.source), lora_key(self.lora)

    def verifying(self, components: Collection[str]) -> AbstractContextManager[None]:
        """Damaged codes still decode to plausible weights, so they are refused. Other files may be swapped."""
        models = [self.source.models[name] for name in components]
        swappable = {path for stored in models if not stored.quantization for path in stored.files}
        return manifest.verifying([path for stored in models for path in stored.files], swappable)

    @contextmanager
    def unchanged_inputs(self) -> Iterator[None]:
        before = self.input_key
        yield
        if self.input_key != before:
            name = self.source.location.name
            raise DqcError(f"{name} changed while it was being read. Wait for its writer, then run again.")

    def warn_if_fp32(self, device: torch.device) -> None:
        """For a dtype that nobody chose. A model loaded on the CPU is usually moved to the GPU, if there is one."""
        denoisers = self.source.denoisers
        is_fp32 = any(dtype_of(self.dtype, name) == torch.float32 for name in denoisers)
        if is_fp32 and (device.type != "cpu" or best_device().type != "cpu"):
            logger.warning(
                "%s is stored in FP32, so it computes in FP32, which on a GPU is slow and needs more VRAM. Pass "
                'dtype="bfloat16", or dtype={"vae": "float32", "default": "bfloat16"} to keep the VAE as it is.',
                self.source.location.name,
            )


def _require_exportable(layout: Layout, choices: Choices, models: dict[str, nn.Module], source: Source) -> None:
    for component, states in choices.speedups.items():
        apply_states(models[component], states)
    require_no_speedups(models, f"The format {layout.name}")
    if not layout.holds_time_table and any(map(has_time_table, models.values())):
        raise DqcError(f"The format {layout.name} cannot hold a pruned model's table of the time. Write --format dqc.")
    if any(stored.quantization for stored in source.models.values()) or not choices.selection:
        raise DqcError(f"The format {layout.name} is written from unquantized weights, with a method. Name those.")


def skeleton(stored: StoredModel, dtype: torch.dtype) -> nn.Module:
    """The model on `meta`, with the layers that its checkpoint has quantized."""
    model = classes.build_on_meta(stored.model_class, stored.config, dtype, stored.tensors)
    modules = dict(weighted_layers(model))
    for name, spec in stored.quantization.layers.items() if stored.quantization else ():
        if replacement_for(modules.get(name)) is None:
            raise DqcError(
                f"The config.json in {stored.origin} quantizes {name}, but {type(model).__name__} has no such layer. "
                "Restore that file, or quantize the model again with this diffusers."
            )
        convert.install(model, name, spec)
    if stored.quantization and stored.quantization.fold:
        install_blank_fold(model, stored.quantization.fold)
    apply_states(model, stored.speedups)
    return model
