"""The bytes of one component's weights and activations under a recipe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from dqc.generation.offload import WEIGHTS_SHARE, moves_whole_blocks, stays_on_the_card
from dqc.generation.schedulers import Scheduler
from dqc.layers import quant_layers
from dqc.layers.folded import BASIS, FOLDED_DTYPE
from dqc.models import structure
from dqc.models.components import Kind, is_denoiser, kind_of, kinds_of
from dqc.models.inventory import layer_at, weight_bytes
from dqc.planning import convert
from dqc.planning.folding import draft_folds
from dqc.planning.recipe import Recipe
from dqc.planning.selection import chosen_layers, recipes_by_component, select
from dqc.quant_methods import QuantSpec
from dqc.tools.fit.activations import Activations, layer_of
from dqc.tools.fit.scratch import scratch_bytes


class Block(NamedTuple):
    """A block or a layer that block offloading moves by itself."""

    weight_bytes: int
    activation_bytes: int
    # Its place in the order in which they run.
    turn: int


@dataclass(frozen=True)
class Footprint:
    """Of one component."""

    kind: Kind
    weight_bytes: int
    blocks: tuple[Block, ...]
    activation_bytes: int
    # Under block offloading, it is on the card while the others run too.
    stays: bool
    # Two under classifier-free guidance, unless that is batched. Zero for a model that runs outside the loop.
    calls_per_step: float


@dataclass
class Sizer:
    """It only counts, since planning a real model anew for each of many recipes would take a second each."""

    # On `meta`.
    models: Mapping[str, nn.Module]
    # None: they are not known.
    activations: Mapping[str, Activations] | None
    vram_bytes: int
    scheduler: Callable[[], Scheduler | None] = lambda: None
    has_triton: bool = True
    _savings: dict[Any, int] = field(default_factory=dict)

    def footprint(self, component: str, setting: Mapping[str, Any]) -> Footprint:
        model = self.models[component]
        savings, specs = self._quantized_layers(component, setting)
        specs |= {name: layer.spec for name, layer in quant_layers(model).items()}
        sizes = _layer_bytes(model)
        sizes.subtract(savings)
        total, kind = weight_bytes(model) - sum(savings.values()), kind_of(component, model)
        if self.activations is None:
            peaks = dict.fromkeys(sizes, round(total * (1 / WEIGHTS_SHARE - 1)))
            denoisers = sum(is_denoiser(*named) for named in self.models.items())
            calls = 1 / denoisers if kind is Kind.DENOISER else 0
        else:
            traced = self.activations[component]
            peaks, calls = dict(traced.peaks), traced.calls_per_step
            for name in specs.keys() & traced.products.keys():
                product = traced.products[name]
                scratch = scratch_bytes(layer_at(model, name), specs[name], product, self.has_triton)
                peaks[name] = max(peaks[name], product.alive_bytes + scratch)
        stays = stays_on_the_card(model)
        blocks = () if stays else self._blocks(model, sizes, peaks)
        return Footprint(kind, total, blocks, max(peaks.values(), default=0), stays, calls)

    def _quantized_layers(
        self, component: str, setting: Mapping[str, Any]
    ) -> tuple[dict[str, int], dict[str, QuantSpec]]:
        """Layer -> the bytes that quantizing it saves or folding it saves at least; and layer -> its spec."""
        if setting["method"] == "none":
            return {}, {}
        model = self.models[component]
        recipe = Recipe.of(
            setting if is_denoiser(component, model) else {"method": "none", "components": {component: setting}}
        )
        selection = select(recipe, recipes_by_component(recipe, kinds_of({component: model})), {component: model})
        savings, specs = {}, {}
        for _, name, spec in chosen_layers(selection):
            layer = layer_at(model, name)
            kind = type(layer), spec, *((weight.shape, weight.dtype) for weight in layer.parameters())
            if kind not in self._savings:
                self._savings[kind] = weight_bytes(layer) - weight_bytes(convert.build(model, name, spec))
            savings[name], specs[name] = self._savings[kind], spec
        draft = draft_folds(recipe, selection, {component: model}, self.scheduler).get(component)
        if draft and (fold := draft.bound()):
            row_bytes = fold.rank * FOLDED_DTYPE.itemsize
            for name in fold.layers:
                weight = model.get_parameter(f"{name}.weight")
                savings[name] = weight.nbytes - len(weight) * row_bytes
                specs.pop(name, None)
            savings[BASIS] = -draft.curve.width * row_bytes
        return savings, specs

    def _blocks(self, model: nn.Module, sizes: Counter[str], peaks: Mapping[str, int]) -> tuple[Block, ...]:
        moved = Counter(dict.fromkeys(structure.repeated_blocks(model), 0))
        owners = {layer: ".".join(layer.split(".")[:2]) for layer in sizes}
        for layer, owner in owners.items():
            if owner in moved:
                moved[owner] += sizes[layer]
        if not moves_whole_blocks(moved, self.vram_bytes):
            moved, owners = +sizes, {}
        block_peaks: dict[str, int] = {}
        for layer, peak in peaks.items():
            owner = owners.get(layer, layer)
            block_peaks[owner] = max(block_peaks.get(owner, 0), peak)
        turns = {name: turn for turn, name in enumerate(block_peaks)}
        return tuple(Block(size, block_peaks.get(name, 0), turns.get(name, len(turns))) for name, size in moved.items())


def _layer_bytes(model: nn.Module) -> Counter[str]:
    sizes: Counter[str] = Counter()
    quantized = quant_layers(model)
    for name, parameter in model.named_parameters():
        owner = name.rpartition(".")[0]
        sizes[owner if owner in quantized else layer_of(name)] += parameter.nbytes
    return sizes
