"""Put new full-precision weights into a live quantized model, at the addresses that its compiled graphs know."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dqc.checkpoint.provenance import note_update, record_of
from dqc.errors import DqcError, RunError, first_line, suggest
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.folded import BASIS, CURE, FOLDED_WEIGHT, FoldedLinear, fold_rows, folded_layers
from dqc.layers.state import Replaced
from dqc.layers.weight_pieces import WeightSource, quantize_weight, require_finite
from dqc.models.components import models_of, qualified
from dqc.models.request import changing_weights
from dqc.planning import convert
from dqc.quant_methods.weight import fields_of
from dqc.rewrites.fold.installing import fold_of
from dqc.serving.wire import device_of

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Targets = dict[str, Replaced | Tensor]


@dataclass(frozen=True)
class RankResult:
    rank: int
    updated: int
    error: str | None = None


def update_weights(
    module: Any, named_tensors: NamedTensors | None, *, group: Any = None, source: int = 0, drop_loras: bool = False
) -> list[RankResult]:
    """Requantize some or all weights, named as in the dense `state_dict`. If any is unfit, nothing changes.

    With a `torch.distributed` group, every rank makes this call. The rank `source` in it gives the tensors, and may
    give None as its module; the others give None as their tensors. It waits for running requests.
    A model with a merged LoRA is refused, unless `drop_loras` says to take the new weights as they are.
    """
    if group is not None:
        with ExitStack() as locks:
            return _broadcast(module, named_tensors, group, source, locks, drop_loras)
    tensors = _collected(named_tensors)
    targets = _targets(module, tensors, drop_loras)
    for name, values in tensors.items():
        require_finite(name, values.detach().to(_dtype_of(targets[name])))
    for name in _embedder_tensors(module, targets):
        _require_unchanged(name, targets[name], tensors[name])
    with changing_weights():
        _note_updates(module, targets)
        for name, values in tensors.items():
            _write(name, targets[name], values)
    return [RankResult(0, len(tensors))]


def _collected(named_tensors: NamedTensors | None) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, values in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors or ():
        if name in tensors or not isinstance(values, Tensor) or values.is_meta:
            raise DqcError(f"{name} is given twice, or is not a tensor with values. Give each weight once.")
        # A sharded trainer's DTensor would be quantized one shard at a time.
        if hasattr(values, "full_tensor"):
            raise DqcError(f"{name} is sharded. Pass its full_tensor().")
        tensors[name] = values
    if not tensors:
        raise DqcError("There are no tensors to update with. Pass a state_dict, or (name, tensor) pairs.")
    return tensors


def _all_targets(component: str, model: nn.Module) -> Targets:
    targets: Targets = dict(model.state_dict(keep_vars=True))
    targets.pop(BASIS, None)
    for name, layer in (quant_layers(model) | folded_layers(model)).items():
        for field in layer.fields:
            del targets[f"{name}.{field}"]
        targets[layer.weight_name(name)] = layer
    return {qualified(component, name.replace(".base_layer.", ".")): target for name, target in targets.items()}


def _note_updates(module: Any, targets: Targets) -> None:
    written = set(map(id, targets.values()))
    for component, model in models_of(module).items() if targets else ():
        # Swappable adapters are no part of the model's weights.
        held = {id(target) for name, target in _all_targets(component, model).items() if ".lora_" not in name}
        if held & written:
            note_update(model, is_whole=held <= written)


def _targets(module: Any, tensors: Mapping[str, Tensor], drop_loras: bool) -> Targets:
    """Checks names, shapes and dtypes, which tensors on `meta` have too."""
    known: Targets = {}
    for component, model in models_of(module).items():
        targets = _all_targets(component, model)
        if given := targets.keys() & tensors.keys():
            convert.require_not_offloaded(component, model, "Update it before offloading, or use model offloading.")
        is_for_adapters = all(".lora_" in name for name in given)
        if not (drop_loras or is_for_adapters) and (record := record_of(model)) and record.loras:
            raise DqcError(
                f"The LoRA {record.loras[0][1].get('file')} is merged into {component or 'the model'}, and new weights "
                "would overwrite it. To keep it, load without lora= and call load_lora_weights. To take the new "
                "weights as they are, pass drop_loras=True. Nothing was changed."
            )
        known |= targets
    for name, values in tensors.items():
        if (target := known.get(name)) is None:
            raise DqcError(f"The model has no tensor {name!r}.{suggest(name, known)} Nothing was changed.")
        shape = target.weight_shape if isinstance(target, Replaced) else tuple(target.shape)
        is_dense = values.is_floating_point() and values.itemsize > 1
        if values.shape != shape or is_dense != _dtype_of(target).is_floating_point:
            raise DqcError(
                f"{name} is {values.dtype} {list(values.shape)}, but should be like {_dtype_of(target)} {list(shape)}. "
                "Nothing was changed."
            )
        if isinstance(target, QuantLayer) and target.spec.is_calibrated:
            raise DqcError(f"{name} was calibrated for its present values. Quantize anew, or use a plain recipe.")
    return {name: known[name] for name in tensors}


def _embedder_tensors(module: Any, targets: Targets) -> list[str]:
    """Those of the targets that a fold's basis was fitted to."""
    layers = {
        qualified(component, layer)
        for component, model in (models_of(module) if targets else {}).items()
        if (fold := fold_of(model))
        for layer in fold.embedder_layers
    }
    return [name for name in targets if name.rpartition(".")[0] in layers]


def _require_unchanged(name: str, target: Any, values: Tensor) -> None:
    if not torch.equal(values.detach().to(target), target):
        raise DqcError(f"{name} differs, and the modulation is folded for its present values. {CURE}")


def _dtype_of(target: Replaced | Tensor) -> torch.dtype:
    return target.compute_dtype if isinstance(target, Replaced) else target.dtype


@torch.no_grad()
def _write(name: str, target: Replaced | Tensor, values: Tensor) -> None:
    if isinstance(target, Tensor):
        target.copy_(values)
        return
    # Rounded first, as a fresh load would.
    weight = WeightSource.of(name, values.to(target.compute_dtype))
    if isinstance(target, FoldedLinear):
        target.fields[FOLDED_WEIGHT].copy_(fold_rows(weight, target.basis, 0, weight.rows))
        return
    source = target.as_matrix(weight)
    for field, new in fields_of(quantize_weight(source, target.spec.weights, target.weight_codes.device)).items():
        target.fields[field].copy_(new)


def _broadcast(
    module: Any, named_tensors: NamedTensors | None, group: Any, source: int, locks: ExitStack, drop_loras: bool
) -> list[RankResult]:
    """Every rank checks before any changes. Then one tensor travels at a time, so no rank holds a dense model."""
    rank, device = distributed.get_rank(group), device_of(group)
    tensors: dict[str, Tensor] = {}
    # Name -> (shape, dtype, its smallest and largest values).
    listing: list[Any] = [{}]
    error = None
    try:
        if rank == source:
            tensors = _collected(named_tensors)
            listing = [{name: (values.shape, values.dtype, _extremes(values)) for name, values in tensors.items()}]
    except DqcError as problem:
        error = str(problem)
    distributed.broadcast_object_list(listing, group=group, group_src=source)
    blanks = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype, _) in listing[0].items()}
    targets: Targets = {}
    try:
        targets = {} if module is None and rank == source else _targets(module, blanks, drop_loras)
        for name, target in targets.items():
            require_finite(name, torch.tensor(listing[0][name][2], dtype=torch.float64).to(_dtype_of(target)))
        locks.enter_context(changing_weights())
    except DqcError as problem:
        error = str(problem)
    _agree(RankResult(rank, 0, error), group, DqcError, "No rank was changed")

    def received(name: str) -> Tensor:
        is_source = rank == source
        values = (
            tensors[name].detach().to(device).contiguous()
            if is_source
            else torch.empty_like(blanks[name], device=device)
        )
        distributed.broadcast(values, group=group, group_src=source)
        return values

    frozen, everyones = _embedder_tensors(module, targets), list[Any]([None] * distributed.get_world_size(group))
    distributed.all_gather_object(everyones, frozen, group=group)
    for name in sorted(set().union(*everyones)):
        values = received(name)
        try:
            if name in frozen:
                _require_unchanged(name, targets[name], values)
        except DqcError as problem:
            error = str(problem)
    _agree(RankResult(rank, 0, error), group, DqcError, "No rank was changed")

    _note_updates(module, targets)
    updated = 0
    for name in blanks:
        values = received(name)
        if name in targets and error is None:
            try:
                _write(name, targets[name], values)
                updated += 1
            except Exception as problem:  # The other ranks must still get their tensors.
                error = f"{name}: {first_line(problem)}"
    return _agree(RankResult(rank, updated, error), group, RunError, "These ranks are partly updated, so reload them")


def _extremes(values: Tensor) -> list[float]:
    return (
        [float(extreme) for extreme in values.detach().aminmax()]
        if values.is_floating_point() and values.numel() and values.itemsize > 1
        else []
    )


def _agree(own: RankResult, group: Any, failure: type[DqcError], state: str) -> list[RankResult]:
    results: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(results, own, group=group)
    if errors := [f"Rank {result.rank}: {result.error}" for result in results if result.error]:
        raise failure(f"{state}. {' '.join(errors)}")
    return results
