"""The bytes of a model's weights under a recipe, and the peak VRAM that follows under each kind of offloading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dqc.generation.offload import WEIGHTS_SHARE, Offload, moves_whole_blocks, stays_on_the_card
from dqc.generation.schedulers import Scheduler
from dqc.layers.folded import BASIS, FOLDED_DTYPE
from dqc.models import structure
from dqc.models.components import is_denoiser, kinds_of
from dqc.models.inventory import layer_at, weight_bytes
from dqc.planning import convert
from dqc.planning.folding import draft_folds
from dqc.planning.recipe import Recipe
from dqc.planning.selection import chosen_layers, recipes_by_component, select
from dqc.tools.fit.activations import Activations

# For the allocator's fragmentation, and the libraries' workspaces.
ALLOWANCE = 1.05


@dataclass(frozen=True)
class Footprint:
    """Of one component."""

    weight_bytes: int
    # The most of its weights that block offloading brings to the card at once.
    resident_bytes: int
    activation_bytes: int
    # Under block offloading, it is on the card while the others run too.
    stays: bool


@dataclass
class Sizer:
    """It only counts, since planning a real model anew for each of many recipes would take a second each."""

    # On `meta`.
    models: Mapping[str, nn.Module]
    # None: they are not known.
    activations: Mapping[str, Activations] | None
    vram_bytes: int
    scheduler: Callable[[], Scheduler | None] = lambda: None
    _savings: dict[Any, int] = field(default_factory=dict)

    def footprint(self, component: str, setting: Mapping[str, Any]) -> Footprint:
        model = self.models[component]
        sizes = _own_bytes(model)
        quantized = self._quantized_layers(component, setting)
        largest_weight = max((sizes[name] for name in quantized), default=0)
        sizes.subtract(quantized)
        total = weight_bytes(model) - sum(quantized.values())
        stays = stays_on_the_card(model)
        resident = 0 if stays else self._resident_bytes(model, sizes, total)
        if self.activations is None:
            return Footprint(total, resident, round(total * (1 / WEIGHTS_SHARE - 1)), stays)
        own = self.activations[component]
        # A quantized layer holds its input's codes, and may decode its weight to 8 bits or more.
        scratch = (own.largest_input_bytes + largest_weight) // 2 if quantized else 0
        return Footprint(total, resident, own.peak_bytes + scratch, stays)

    def _quantized_layers(self, component: str, setting: Mapping[str, Any]) -> dict[str, int]:
        """Layer -> the bytes that quantizing it saves, or at least that folding it does."""
        if setting["method"] == "none":
            return {}
        model = self.models[component]
        recipe = Recipe.of(
            setting if is_denoiser(component, model) else {"method": "none", "components": {component: setting}}
        )
        selection = select(recipe, recipes_by_component(recipe, kinds_of({component: model})), {component: model})
        savings = {}
        for _, name, spec in chosen_layers(selection):
            layer = layer_at(model, name)
            kind = type(layer), spec, *((weight.shape, weight.dtype) for weight in layer.parameters())
            if kind not in self._savings:
                self._savings[kind] = weight_bytes(layer) - weight_bytes(convert.build(model, name, spec))
            savings[name] = self._savings[kind]
        draft = draft_folds(recipe, selection, {component: model}, self.scheduler).get(component)
        if draft and (fold := draft.bound()):
            row_bytes = fold.rank * FOLDED_DTYPE.itemsize
            for name in fold.layers:
                weight = model.get_parameter(f"{name}.weight")
                savings[name] = weight.nbytes - len(weight) * row_bytes
            savings[BASIS] = -draft.curve.width * row_bytes
        return savings

    def _resident_bytes(self, model: nn.Module, sizes: Counter[str], total: int) -> int:
        blocks = Counter(dict.fromkeys(structure.repeated_blocks(model), 0))
        for name, size in sizes.items():
            if block := next((block for block in blocks if f"{name}.".startswith(f"{block}.")), None):
                blocks[block] += size
        if moves_whole_blocks(blocks, self.vram_bytes):
            return total - blocks.total() + max(blocks.values())
        return max(sizes.values(), default=0)


def peak_bytes(footprints: Mapping[str, Footprint], offload: Offload) -> int:
    parts = footprints.values()
    if offload == Offload.NONE:
        peak = sum(part.weight_bytes for part in parts) + max(part.activation_bytes for part in parts)
    elif offload == Offload.MODEL:
        peak = max(part.weight_bytes + part.activation_bytes for part in parts)
    else:
        peak = max(part.resident_bytes + part.activation_bytes for part in parts)
        peak += sum(part.weight_bytes for part in parts if part.stays)
    return round(ALLOWANCE * peak)


def _own_bytes(model: nn.Module) -> Counter[str]:
    """By the names that a plan gives to layers and tensors."""
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        sizes[name.removesuffix(".weight").removesuffix(".bias")] += parameter.nbytes
    return sizes
