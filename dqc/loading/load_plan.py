"""A source and a recipe, worked out on `meta` before a single weight is read.

Each model that dqc loads is built with no storage, the recipe selects its layers, and quantized layers take their
places. A `Stream` then pairs the model's tensors with the files'.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import torch
from torch import nn

from dqc.backends.hardware import best_device
from dqc.calibration import Fitted, with_fitted_decisions
from dqc.checkpoint.foreign.export import Layout
from dqc.checkpoint.lora import Loras, read_changes
from dqc.checkpoint.source import Source
from dqc.checkpoint.stored_model import StoredModel
from dqc.errors import DqcError
from dqc.layers import REPLACEMENTS
from dqc.loading.dtypes import Dtypes, dtype_of, resolve_dtypes
from dqc.loading.stream import Stream
from dqc.models import classes
from dqc.models.inventory import weighted_layers
from dqc.plan import ComponentSize, Plan
from dqc.planning import convert
from dqc.planning.description import describe
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Selection, chosen_layers, recipes_by_component, select
from dqc.planning.speedups import choose_speedups, require_no_speedups, sped_up_components
from dqc.speedups import apply_states

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadPlan:
    source: Source
    dtype: Dtypes
    selection: Selection
    # The denoisers, and whatever else changes or only dqc can read. Others are left to their own library.
    streams: dict[str, Stream]
    recipe: Recipe
    lora: Loras | None
    # None: dqc's own.
    layout: Layout | None

    @classmethod
    def of(
        cls,
        source: Source,
        recipe: Recipe | None,
        dtype: Dtypes | None = None,
        lora: Loras | None = None,
        layout: Layout | None = None,
        fitted: Fitted | None = None,
    ) -> LoadPlan:
        """A recipe that needs calibration can be planned without `fitted`, but not streamed."""
        dtype, recipe = resolve_dtypes(dtype, source), recipe or Recipe(method="none")
        recipes = recipes_by_component(recipe, source.kinds)
        changes, fitted = read_changes(lora, source), fitted or {}
        changed = {*recipes, *changes, *sped_up_components(recipe)}
        models = {
            name: skeleton(stored, dtype_of(dtype, name))
            for name, stored in source.models.items()
            if name in changed or stored.needs_dqc or name in source.denoisers
        }
        selection = select(recipe, recipes, models)
        for component, states in choose_speedups(recipe, models).items():
            apply_states(models[component], states)
        if layout:
            selection = _for_export(layout, selection, models, source)
        groups = {name: layout.scale_groups(models[name], own) for name, own in selection.items() if layout}
        selection = with_fitted_decisions(selection, fitted)
        for component, name, spec in chosen_layers(selection):
            convert.install(models[component], name, spec)
        streams = {
            name: Stream.match(models[name], source.models[name], changes.get(name), fitted.get(name), groups.get(name))
            for name in models
        }
        return cls(source, dtype, selection, streams, recipe, lora, layout)

    @property
    def awaits_calibration(self) -> bool:
        return any(stream.awaits_calibration for stream in self.streams.values())

    @property
    def plan(self) -> Plan:
        others = [(name, stored.nbytes) for name, stored in self.source.models.items() if name not in self.streams]
        models = {name: stream.model for name, stream in self.streams.items()}
        plan = describe(
            models, self.selection, tuple(ComponentSize(name, n, n, self.source.kinds[name]) for name, n in others)
        )
        notes = [*plan.notes, *self.source.notes]
        if self.awaits_calibration:
            notes.append("Calibration keeps each technique only where it helps, so the sizes may come out smaller.")
        return replace(plan, notes=tuple(notes))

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


def _for_export(layout: Layout, selection: Selection, models: dict[str, nn.Module], source: Source) -> Selection:
    require_no_speedups(models, f"The format {layout.name}")
    if any(stored.quantization for stored in source.models.values()) or not selection:
        raise DqcError(f"The format {layout.name} is written from unquantized weights, with a method. Name those.")
    return layout.amend(selection, models)


def skeleton(stored: StoredModel, dtype: torch.dtype) -> nn.Module:
    """The model on `meta`, with the layers that its checkpoint has quantized."""
    model = classes.build_on_meta(stored.model_class, stored.config, dtype)
    modules = dict(weighted_layers(model))
    for name, spec in stored.quantization.layers.items() if stored.quantization else ():
        if type(modules.get(name)) not in REPLACEMENTS:
            raise DqcError(
                f"The config.json in {stored.origin} quantizes {name}, but {type(model).__name__} has no such layer. "
                "Restore that file, or quantize the model again with this diffusers."
            )
        convert.install(model, name, spec)
    apply_states(model, stored.speedups)
    return model
