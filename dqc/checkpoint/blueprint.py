"""A source and a recipe, worked out on `meta` before a single weight is read."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from dqc import convert, structure
from dqc.checkpoint import classes
from dqc.checkpoint.lora import Loras, read_changes
from dqc.checkpoint.source import Source, StoredModel
from dqc.checkpoint.stream import Stream
from dqc.errors import DqcError
from dqc.layers import REPLACEMENTS
from dqc.plan import ComponentSize, Plan
from dqc.recipe import Recipe
from dqc.selection import Selection, recipes_by_component, select


@dataclass(frozen=True)
class Blueprint:
    source: Source
    dtype: torch.dtype
    selection: Selection
    # The denoisers, and whatever else changes or has no folder. Other components are left to their own library.
    streams: dict[str, Stream]

    @classmethod
    def draw(
        cls, source: Source, recipe: Recipe | None, dtype: torch.dtype | None = None, lora: Loras | None = None
    ) -> Blueprint:
        dtype, recipe = dtype or source.dtype, recipe or Recipe(method="none")
        recipes = recipes_by_component(recipe, source.models)
        changes = read_changes(lora, source)
        models = {
            name: skeleton(stored, dtype)
            for name, stored in source.models.items()
            if name in (*recipes, *changes)
            or stored.quantization
            or stored.origin.is_file()
            or structure.is_denoiser(name)
        }
        selection = select(recipe, recipes, models)
        for component, decisions in selection.items():
            for name, decision in decisions.items():
                if decision.spec:
                    convert.install(models[component], name, decision.spec)
        return cls(
            source,
            dtype,
            selection,
            {name: Stream.match(models[name], source.models[name], changes.get(name)) for name in models},
        )

    @property
    def plan(self) -> Plan:
        others = [(name, stored.nbytes) for name, stored in self.source.models.items() if name not in self.streams]
        models = {name: stream.model for name, stream in self.streams.items()}
        return convert.describe(models, self.selection, tuple(ComponentSize(name, n, n) for name, n in others))


def skeleton(stored: StoredModel, dtype: torch.dtype) -> nn.Module:
    """The model on `meta`, with the layers that its checkpoint has quantized."""
    model = classes.build_on_meta(stored.model_class, stored.config, dtype)
    modules = dict(model.named_modules())
    for name, spec in stored.quantization.layers.items() if stored.quantization else ():
        if type(modules.get(name)) not in REPLACEMENTS:
            raise DqcError(
                f"The config.json in {stored.origin} quantizes {name}, but {type(model).__name__} has no such layer. "
                "Restore that file, or quantize the model again with this diffusers."
            )
        convert.install(model, name, spec)
    return model
