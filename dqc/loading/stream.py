"""Lazy weight processing: the pieces that turn a model on `meta` into its final tensors.

Headers say where every tensor is, so each is read exactly when it is needed, whatever the order or the sharding
of the files. A piece is quantized as it arrives, handed on, and dropped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from dqc.calibration import FittedLayer
from dqc.checkpoint.configs import with_current_names
from dqc.checkpoint.layout import COMPUTE_DTYPES, disk_fields, disk_name, disk_tensors, tied_names
from dqc.checkpoint.lora import MergedTensor, ModelChanges, with_loras
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import HeldTensor, Piece, ReadableTensor, pieces_of, some_names
from dqc.errors import DqcError
from dqc.io.progress import Advance
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.base import MARKS
from dqc.layers.folded import FOLDED_DTYPE, HELD_DTYPE, folded_tensor_names
from dqc.layers.weight_pieces import WeightSource, largest_magnitude, quantize_pieces, require_finite
from dqc.models import classes
from dqc.quant_methods import WHOLE
from dqc.quant_methods.scales import E8M0_NAN
from dqc.quant_methods.weight import Fields, field_blocks, fields_of

UNQUANTIZED_DTYPES = (*COMPUTE_DTYPES.values(), torch.float64)


@dataclass(frozen=True)
class Stream:
    # One that comes from files is on `meta` until it is filled.
    model: nn.Module
    # What the source holds for each of the model's tensors, with any LoRAs merged in.
    stored: dict[str, ReadableTensor]
    # The new layers for those that are unquantized in the source.
    to_quantize: dict[str, QuantLayer] = dataclasses.field(default_factory=dict)
    # Those of them that calibration has quantized already.
    fitted: Mapping[str, FittedLayer] = dataclasses.field(default_factory=dict)
    scale_groups: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def match(cls, model: nn.Module, source: StoredModel, changes: ModelChanges | None = None) -> Stream:
        """`model` is the source's skeleton."""
        return cls(model, with_loras(_match_tensors(model, source), changes))

    @classmethod
    def of_live(cls, model: nn.Module) -> Stream:
        parameters = model.named_parameters(remove_duplicate=False)
        return cls(model, {name: HeldTensor.of(Path(), parameter.detach()) for name, parameter in parameters})

    @property
    def nbytes(self) -> int:
        """Of all the pieces."""
        return sum(tensor.nbytes for tensor in disk_tensors(self.model).values())

    def pieces(self, device: torch.device, round_first: bool = True) -> Iterator[Iterator[Piece]]:
        """For each source tensor, the pieces of `disk_tensors(model)` that it gives. Nothing is read until asked for.

        With `round_first`, weights are rounded to the model's dtype, as `from_pretrained` would, then quantized.
        """
        targets, buffers = disk_tensors(self.model), self._buffers()
        owners = {layer.weight_name(name): name for name, layer in self.to_quantize.items()}
        for name, stored in self.stored.items():
            if name in owners:
                yield self.layer_pieces(owners[name], device, round_first)
            else:
                yield _checked(name, stored, targets[name].dtype, id(stored) in buffers)

    def pieces_as_stored(self, source: StoredModel) -> Iterator[Iterator[Piece]]:
        """Under the files' own names and dtypes, so that a copy of a component loses nothing."""
        buffers = self._buffers()
        return (_checked(name, stored, stored.dtype, id(stored) in buffers) for name, stored in source.tensors.items())

    def _buffers(self) -> set[int]:
        names = (name for name, _ in self.model.named_buffers(remove_duplicate=False))
        return {id(self.stored[name]) for name in names if name in self.stored}

    def bands(self, name: str, device: torch.device, round_first: bool = True) -> Iterator[tuple[int, Fields]]:
        """A layer in `to_quantize`, as (first row, the fields of some rows)."""
        spec, fitted = self.to_quantize[name].spec, self.fitted[name].fields() if name in self.fitted else {}
        assert fitted or not spec.is_calibrated, "calibration comes before streaming"
        group = self.scale_groups.get(name, ())
        if fitted and not group:
            yield 0, fitted
            return
        # Calibration chose codes under the layer's own scale, so in a group only its input scale is kept.
        assert not any((spec.smoothing, spec.low_rank)), "these change the weight that the codes stand for"
        maxima = [largest_magnitude(self._matrix(member, round_first), spec.weights, device) for member in group]
        amax = torch.stack(maxima).amax(0) if group else None
        for row, piece in quantize_pieces(self._matrix(name, round_first), spec.weights, device, amax):
            yield row, fitted | fields_of(piece)

    def layer_pieces(self, name: str, device: torch.device, round_first: bool = True) -> Iterator[Piece]:
        spec = self.to_quantize[name].spec
        for row, fields in self.bands(name, device, round_first):
            for field, values in fields.items():
                height, _ = field_blocks(spec)[field]  # How many of the weight's rows share a row of this field.
                first = 0 if height == WHOLE else row // height
                yield Piece(f"{name}.{disk_name(field, spec)}", first * values.shape[1], values)

    def _matrix(self, name: str, round_first: bool) -> WeightSource:
        layer = self.to_quantize[name]
        stored = self.stored[layer.weight_name(name)]
        dtype = layer.compute_dtype if round_first and not isinstance(stored, MergedTensor) else stored.dtype

        def read(start: int, stop: int) -> Tensor:
            return stored.rows(start, stop).to(dtype)

        rows = stored.shape[0]
        return layer.as_matrix(WeightSource(layer.weight_name(name), rows, stored.numel // rows, read))


def copy_pieces(pieces: Iterable[Piece], targets: Mapping[str, Tensor], advance: Advance) -> None:
    """A piece that has no target is only read, which checks it."""
    for name, start, values in pieces:
        if name in targets:
            targets[name].view(-1)[start : start + values.numel()].copy_(values.reshape(-1))
        advance(values.nbytes)


def _checked(name: str, stored: ReadableTensor, dtype: torch.dtype, is_buffer: bool) -> Iterator[Piece]:
    for piece in pieces_of(name, stored):
        values = piece.values.to(dtype)
        if dtype in UNQUANTIZED_DTYPES and not is_buffer:  # Masks hold -inf on purpose.
            if not values.sum().isfinite():  # The sum is quicker than the exact test, but may overflow.
                require_finite(name, values)
        elif _holds_nan_code(name, values):
            raise DqcError(f"{name} in {stored.path} holds NaN. The file is damaged: copy or download it again.")
        yield piece._replace(values=values)


def _holds_nan_code(name: str, values: Tensor) -> bool:
    """E4M3's NaNs are the largest signed and the largest unsigned byte, and E8M0's is the latter."""
    if values.dtype == torch.float8_e4m3fn:
        return bool(values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF)
    return values.dtype == torch.uint8 and name.endswith(".weight_scale") and bool(values.max() == E8M0_NAN)


def _match_tensors(model: nn.Module, source: StoredModel) -> dict[str, ReadableTensor]:
    """Pair each tensor that the model needs with one in its files, or say why the two do not belong together."""
    found = dict(source.tensors) if source.needs_dqc else with_current_names(model, source.tensors)
    for names in tied_names(model):
        _settle_tie(model, names, found)
    wanted, layers = disk_tensors(model), quant_layers(model)
    _restore_true_dtypes(found, wanted, layers)
    held = [name for name in folded_tensor_names(model) if name in found and found[name].dtype == HELD_DTYPE]
    found |= {name: replace(found[name], dtype=FOLDED_DTYPE) for name in held}
    fields = {key for name, layer in layers.items() for key in disk_fields(name, layer.spec, layer.fields)}
    _require_agreement(model, wanted, found, source, exact=fields)
    return {name: found[name] for name in wanted}


def _settle_tie(model: nn.Module, names: list[str], found: dict[str, ReadableTensor]) -> None:
    """Files may hold a tied weight under any of its names. As in transformers, copies that differ are untied."""
    first, *others = names
    for alias in filter(found.__contains__, others):
        if first in found and _differ(found[first], found[alias]):
            owner, _, field = alias.rpartition(".")
            setattr(model.get_submodule(owner), field, nn.Parameter(torch.empty_like(model.get_parameter(alias))))
        else:
            found.setdefault(first, found.pop(alias))


def _differ(first: ReadableTensor, second: ReadableTensor) -> bool:
    if not (first.path.exists() and second.path.exists()):  # What is still on the hub is only being planned.
        return False
    pairs = zip(pieces_of("", first), pieces_of("", second), strict=True)
    return first.shape != second.shape or not all(torch.equal(left.values, right.values) for left, right in pairs)


def _restore_true_dtypes(
    found: dict[str, ReadableTensor], wanted: dict[str, Tensor], layers: dict[str, QuantLayer]
) -> None:
    """Without `dqc.register`, `save_pretrained` writes the layers' parameters as they are in memory."""
    for prefix, layer in layers.items():
        for mark in MARKS:
            found.pop(f"{prefix}.{mark}", None)  # The config says it too.
        names = {f"{prefix}.{field}": f"{prefix}.{disk_name(field, layer.spec)}" for field in layer.fields}
        if names.keys() <= found.keys():
            for held, name in names.items():
                tensor, true = found.pop(held), wanted[name]
                fits = tensor.nbytes == true.nbytes
                found[name] = replace(tensor, dtype=true.dtype, shape=tuple(true.shape)) if fits else tensor


def _require_agreement(
    model: nn.Module, wanted: dict[str, Tensor], found: dict[str, ReadableTensor], source: StoredModel, exact: set[str]
) -> None:
    """Floats may be stored in another dtype, except those in `exact`."""
    cure = "The weights and config.json do not belong together: copy or download the model again."
    surplus = sorted(found.keys() - wanted.keys())
    if missing := sorted(wanted.keys() - found.keys()):
        raise DqcError(f"{source.origin} lacks {some_names(missing)}. {cure}")
    if surplus and source.quantization:
        raise DqcError(f"{source.origin} holds {some_names(surplus)}, which its config does not explain. {cure}")
    if surplus := classes.unexplained(model, surplus):
        raise DqcError(
            f"{source.origin} holds {some_names(surplus)}, which its config does not explain. {cure} If the model is "
            "meant to run without them, load it with from_pretrained and call save_pretrained, which drops them."
        )
    for name, tensor in wanted.items():
        stored = found[name]
        castable = name not in exact and tensor.dtype in UNQUANTIZED_DTYPES and stored.dtype in UNQUANTIZED_DTYPES
        if stored.shape != tensor.shape or (stored.dtype != tensor.dtype and not castable):
            raise DqcError(
                f"{name} in {source.origin} is {stored.dtype} {list(stored.shape)}, but should be "
                f"{tensor.dtype} {list(tensor.shape)}. {cure}"
            )
