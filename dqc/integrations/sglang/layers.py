"""Put the layers of dqc's plan, which has diffusers' names, into SGLang's model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed import tensor_model_parallel_all_gather
from sglang.multimodal_gen.runtime.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from sglang.multimodal_gen.runtime.loader.utils import get_param_names_mapping, hf_to_custom_state_dict
from torch import Tensor, nn

from dqc.checkpoint.layout import disk_fields, disk_name, disk_tensors
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.integrations.servers import require_alike
from dqc.integrations.sglang.folded import fill_fold, install_fold
from dqc.integrations.sharded import ShardedLinear
from dqc.layers import REPLACEMENTS, QuantLayer, QuantLinear, quant_layers
from dqc.layers.folded import BASIS, FOLDED_WEIGHT, folded_layers
from dqc.loading.stream import Stream, copy_pieces
from dqc.planning import convert
from dqc.rewrites.fold.installing import fold_of

NamedTensors = Iterator[tuple[str, Tensor]]


class UndecidedMethod(LinearMethodBase):
    """Each layer's while the model is built. Under SGLang's own, models would plan to read `weight` directly."""

    create_weights = UnquantizedLinearMethod.create_weights

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        raise DqcError("dqc's plugin did not reach this SGLang's loader. Install SGLang 1.0.")

    apply = UnquantizedLinearMethod.apply


class DqcLinearMethod(LinearMethodBase):
    create_weights = UnquantizedLinearMethod.create_weights

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        all_gather = partial(tensor_model_parallel_all_gather, tp_group=getattr(layer, "tp_group", None))
        return layer.dqc.multiply(x, bias, all_gather)


def wrap_with_lora(original: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """SGLang wraps every `nn.Linear`. One inside a layer of its own gets its LoRA from that layer's wrapper."""
    return None if getattr(layer, "is_inner", False) else original(layer, *args, **kwargs)


class Transplant:
    """`install` changes SGLang's model while that is on `meta`, and `tensors` then feeds SGLang's loader."""

    def __init__(self, stream: Stream, home: torch.device, device: torch.device) -> None:
        """Weights are quantized on `device`, and kept at `home`."""
        self.stream, self.home, self.device = stream, home, device
        self.layers, self.folded = quant_layers(stream.model), folded_layers(stream.model)
        self.blanks = disk_tensors(stream.model)
        self.pieces: dict[str, Iterator[Piece]] = dict(zip(stream.stored, stream.pieces(device), strict=True))
        # SGLang's name of a layer -> the plan's layers that it is made of, from the top down.
        self.sources: dict[str, list[str]] = {}
        # A folded layer -> SGLang's name for it.
        self.folded_targets: dict[str, str] = {}

    def install(self, model: Any, config: Any) -> None:
        self.model = model
        if getattr(model, "preprocess_loaded_state_dict", None):
            raise DqcError(
                f"SGLang rearranges the weights of {type(model).__name__} as it loads them, which dqc cannot follow. "
                "Use one of SGLang's own methods, or serve it with diffusers or vLLM-Omni."
            )
        sources = self._sources_of_layers()
        if fold := fold_of(self.stream.model):
            alone = {parts[0]: target for target, parts in sources.items() if len(parts) == 1}
            self.folded_targets = {name: alone[name] for name in fold.layers if name in alone}
            install_fold(model, fold, self.folded_targets, self.home)
        self.sources = {target: parts for target, parts in sources.items() if not self.layers.keys().isdisjoint(parts)}
        for target, names in self.sources.items():
            require_alike(target, names, [self.layers[name].spec if name in self.layers else None for name in names])
            host_layer = model.get_submodule(target)
            if isinstance(host_layer, LinearBase) and _loads_as_usual(host_layer):
                self._install_share(target, host_layer, names)
            elif type(host_layer) in REPLACEMENTS and host_layer.weight.shape == self.layers[names[0]].weight_shape:
                self._install_whole(target, self.layers[names[0]])
            else:
                raise DqcError(_cannot_place(names[0]))
            model.get_submodule(target).quant_config = config  # Without one, SGLang's fused GELU reads `weight`.
        for module in model.modules():
            if isinstance(getattr(module, "quant_method", None), UndecidedMethod):
                module.quant_method = UnquantizedLinearMethod()

    def tensors(self) -> NamedTensors:
        """Quantized layers are filled here, and have SGLang's names. The rest is left to SGLang to rename and split."""
        for target, names in self.sources.items():
            host_layer = self.model.get_submodule(target)
            if isinstance(host_layer, QuantLayer):
                self._fill_whole(host_layer, names[0])
            else:
                self._fill_share(host_layer.dqc, names)
        if self.folded:
            weights = ((target, self._read(f"{name}.{FOLDED_WEIGHT}")) for name, target in self.folded_targets.items())
            fill_fold(self.model, self._read(BASIS), weights)
        for target in (*self.sources, *self.folded_targets.values()):
            state = self.model.get_submodule(target).state_dict()
            yield from ((f"{target}.{key}", values) for key, values in state.items() if key != "bias")
        for name in list(self.pieces):
            yield name, self._read(name)

    def _sources_of_layers(self) -> dict[str, list[str]]:
        """SGLang renames and joins a number in place of each weight, which shows where that weight would go."""
        names = [name.removesuffix(".weight") for name in self.blanks if name.endswith(".weight")]
        names += self.folded
        numbers = {f"{name}.weight": torch.tensor([number], device="cpu") for number, name in enumerate(names)}
        known = set(self.model.state_dict())
        mapping = get_param_names_mapping(self.model.param_names_mapping, valid_target_names=known)
        placed, _ = hf_to_custom_state_dict(numbers, mapping, valid_target_names=known)
        sources = {
            target.removesuffix(".weight"): [names[number] for number in joined.tolist()]
            for target, joined in placed.items()
            if target in known
        }
        if lost := self.layers.keys() - {name for parts in sources.values() for name in parts}:
            raise DqcError(_cannot_place(min(lost)))
        return sources

    def _install_share(self, target: str, host_layer: Any, names: list[str]) -> None:
        layers, (local_height, local_width) = [self.layers[name] for name in names], host_layer.weight.shape
        heights = [layer.weight_shape[0] for layer in layers]
        if local_height != host_layer.output_size:
            heights = host_layer.output_partition_sizes
        if len(layers) == 1:  # One weight may hold several parts that are each split, as FLUX.2's Q, K, V and MLP are.
            layers *= len(heights)
        if len(layers) != len(heights) or sum(heights) != local_height:
            raise DqcError(_cannot_place(names[0]))
        specs, is_stored = [layer.spec for layer in layers], names[0] not in self.stream.to_quantize
        dtype = host_layer.weight.dtype
        host_layer.dqc = ShardedLinear(target, host_layer, specs, heights, local_width, is_stored, dtype, self.home)
        for linear in host_layer.dqc:
            linear.few_rows, linear.is_inner = layers[0].few_rows, True
        host_layer.quant_method = DqcLinearMethod()
        # SGLang asks a layer's weight for its device and its dtype.
        host_layer.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=self.home), requires_grad=False)

    def _install_whole(self, target: str, planned: QuantLayer) -> None:
        """For torch's own layers, which SGLang neither splits nor offers to a quantization method."""
        layer = convert.build(self.model, target, planned.spec, str(self.home))
        if isinstance(layer, QuantLinear) and isinstance(planned, QuantLinear):
            layer.few_rows = planned.few_rows
        convert.place(self.model, target, layer)

    def _fill_share(self, share: ShardedLinear, names: list[str]) -> None:
        for number, name in enumerate(names):
            numbers = [number] if len(names) > 1 else range(len(share.parts))
            if not share.is_stored:
                del self.pieces[f"{name}.weight"]
                share.load("weight_codes", self.stream.stored[f"{name}.weight"].whole(), numbers, self.device)
                continue
            for field in share.fields_to_load(number):
                share.load(field, self._read(f"{name}.{disk_name(field, self.layers[name].spec)}"), numbers)

    def _fill_whole(self, layer: QuantLayer, name: str) -> None:
        self._copy(disk_fields(name, layer.spec, layer.fields))

    def _read(self, name: str) -> Tensor:
        values = torch.empty_like(self.blanks[name], device="cpu")
        self._copy({name: values})
        return values

    def _copy(self, targets: Mapping[str, Tensor]) -> None:
        """A weight that is quantized as it is read gives the pieces of all its fields."""
        for name in targets:
            copy_pieces(self.pieces.pop(name, ()), targets, lambda size: None)


def _loads_as_usual(host_layer: Any) -> bool:
    """Some models put a loader in its place that reorders the rows."""
    return getattr(host_layer.weight.weight_loader, "__self__", None) is host_layer


def _cannot_place(name: str) -> str:
    return f"SGLang's model holds {name} in a way that dqc cannot follow. Quantize with that layer under `ignore`."
