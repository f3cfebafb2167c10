"""Lazy weight processing: the pieces that turn a model on `meta` into its final tensors.

Headers say where every tensor is, so each is read exactly when it is needed, whatever the order or the sharding
of the files. A piece is quantized as it arrives, handed on, and dropped.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dqc.calibration import FittedLayer
from dqc.checkpoint import classes
from dqc.checkpoint.layout import COMPUTE_DTYPES, disk_fields, disk_name, disk_tensors, tied_names
from dqc.checkpoint.lora import MergedTensor, ModelChanges, with_loras
from dqc.checkpoint.source import StoredModel
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, pieces_of, some_names
from dqc.errors import DqcError
from dqc.layers import QuantLayer
from dqc.layers.weight_pieces import WeightSource, quantize_pieces, require_finite
from dqc.planning.convert import quant_layers
from dqc.quant_methods.scales import E8M0_NAN
from dqc.quant_methods.weight import field_blocks, fields_of

logger = logging.getLogger(__name__)

_DENSE = (*COMPUTE_DTYPES.values(), torch.float64)


@dataclass(frozen=True)
class Stream:
    # Its quantized layers are in place. Its tensors are on `meta` until they are loaded.
    model: nn.Module
    # By the names of `disk_tensors(model)`.
    stored: dict[str, ReadableTensor]
    # The layers that are unquantized in the files.
    to_quantize: dict[str, QuantLayer]
    # Those of them that calibration has quantized already.
    fitted: Mapping[str, FittedLayer]

    @classmethod
    def match(
        cls,
        model: nn.Module,
        source: StoredModel,
        changes: ModelChanges | None = None,
        fitted: Mapping[str, FittedLayer] | None = None,
    ) -> Stream:
        """Pair each tensor of the model with one in the files, or say why they do not belong together."""
        layers = quant_layers(model)
        to_quantize = {} if source.quantization else layers
        wanted = disk_tensors(model)
        for name, layer in to_quantize.items():
            for key in disk_fields(name, layer.spec, layer.fields):
                del wanted[key]
            wanted[layer.weight_name(name)] = layer.weight
        found = dict(source.tensors) if source.needs_dqc else classes.with_current_names(model, source.tensors)
        for first, *others in tied_names(model):
            for alias in found.keys() & others:
                found.setdefault(first, found.pop(alias))
        if source.quantization:
            _restore_true_dtypes(found, wanted, layers)
        exact = {key for name, layer in layers.items() for key in disk_fields(name, layer.spec, layer.fields)}
        _require_agreement(wanted, found, source, exact if source.quantization else set())
        found = with_loras(found, changes)
        return cls(model, {name: found[name] for name in wanted}, to_quantize, fitted or {})

    @property
    def awaits_calibration(self) -> bool:
        return any(layer.spec.is_calibrated and name not in self.fitted for name, layer in self.to_quantize.items())

    @property
    def nbytes(self) -> int:
        """Of all the pieces."""
        return sum(tensor.nbytes for tensor in disk_tensors(self.model).values())

    def pieces(self, device: torch.device, round_first: bool = True) -> Iterator[Iterator[Piece]]:
        """For each source tensor, its pieces, which are read only when asked for.

        With `round_first`, weights are rounded to the model's dtype, as `from_pretrained` would, then quantized.
        """
        targets = disk_tensors(self.model)
        owners = {layer.weight_name(name): name for name, layer in self.to_quantize.items()}
        for name, stored in self.stored.items():
            if (layer_name := owners.get(name)) in self.fitted:
                yield self._calibrated(layer_name)
            elif layer_name is not None:
                yield self._quantized(layer_name, stored, device, round_first)
            else:
                yield self._copied(name, stored, targets[name].dtype)

    def _copied(self, name: str, stored: ReadableTensor, dtype: torch.dtype) -> Iterator[Piece]:
        for piece in pieces_of(name, stored):
            values = piece.values.to(dtype)
            if dtype in _DENSE and not _is_buffer(self.model, name):  # Masks hold -inf on purpose.
                require_finite(name, values)
            elif _holds_nan_code(name, values):
                raise DqcError(f"{name} in {stored.path} holds NaN. The file is damaged: copy or download it again.")
            yield piece._replace(values=values)

    def _calibrated(self, name: str) -> Iterator[Piece]:
        for field, values in self.fitted[name].fields().items():
            yield Piece(f"{name}.{disk_name(field, self.to_quantize[name].spec)}", 0, values)

    def _quantized(self, name: str, stored: ReadableTensor, device: torch.device, round_first: bool) -> Iterator[Piece]:
        layer = self.to_quantize[name]
        assert not layer.spec.is_calibrated, "calibration comes before streaming"
        scheme, rows = layer.spec.weights, stored.shape[0]
        columns = stored.numel // rows
        dtype = layer.compute_dtype if round_first and not isinstance(stored, MergedTensor) else stored.dtype

        def read(start: int, stop: int) -> Tensor:
            return stored.rows(start, stop).to(dtype)

        matrix = layer.as_matrix(WeightSource(layer.weight_name(name), rows, columns, read))
        for row, piece in quantize_pieces(matrix, scheme, device):
            for field, values in fields_of(piece).items():
                first = row // height if (height := field_blocks(layer.spec)[field][0]) else 0
                yield Piece(f"{name}.{disk_name(field, layer.spec)}", first * values.shape[1], values)


def _restore_true_dtypes(
    found: dict[str, ReadableTensor], wanted: dict[str, Tensor], layers: dict[str, QuantLayer]
) -> None:
    """Without `dqc.register`, `save_pretrained` writes the layers' parameters as they are in memory."""
    for prefix, layer in layers.items():
        names = {f"{prefix}.{field}": f"{prefix}.{disk_name(field, layer.spec)}" for field in layer.fields}
        if names.keys() <= found.keys():
            for held, name in names.items():
                tensor, true = found.pop(held), wanted[name]
                fits = tensor.nbytes == true.nbytes
                found[name] = replace(tensor, dtype=true.dtype, shape=tuple(true.shape)) if fits else tensor


def _holds_nan_code(name: str, values: Tensor) -> bool:
    """E4M3's NaNs are the largest signed and the largest unsigned byte, and E8M0's is the latter."""
    if values.dtype == torch.float8_e4m3fn:
        return bool(values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF)
    return values.dtype == torch.uint8 and name.endswith(".weight_scale") and bool(values.max() == E8M0_NAN)


def _is_buffer(model: nn.Module, name: str) -> bool:
    owner, _, field = name.rpartition(".")
    return field in model.get_submodule(owner)._buffers


def _require_agreement(
    wanted: dict[str, Tensor], found: dict[str, ReadableTensor], source: StoredModel, exact: set[str]
) -> None:
    """Floats may be stored in another dtype, except those in `exact`."""
    cure = "The weights and config.json do not belong together: copy or download the model again."
    surplus = sorted(found.keys() - wanted.keys())
    if missing := sorted(wanted.keys() - found.keys()):
        raise DqcError(f"{source.origin} lacks {some_names(missing)}. {cure}")
    if surplus and source.quantization:
        raise DqcError(f"{source.origin} holds {some_names(surplus)}, which its config does not explain. {cure}")
    if surplus and classes.library_of(source.model_class) == "diffusers":  # A text encoder is often half a model.
        logger.warning("%s holds %s, which the model does not use.", source.origin, some_names(surplus))
    for name, tensor in wanted.items():
        stored = found[name]
        castable = name not in exact and tensor.dtype in _DENSE and stored.dtype in _DENSE
        if stored.shape != tensor.shape or (stored.dtype != tensor.dtype and not castable):
            raise DqcError(
                f"{name} in {source.origin} is {stored.dtype} {list(stored.shape)}, but should be "
                f"{tensor.dtype} {list(tensor.shape)}. {cure}"
            )
