"""Lazy weight processing: the pieces that turn a model on `meta` into its final tensors.

Headers say where every tensor is, so each is read exactly when it is needed, whatever the order or the sharding
of the files. A piece is quantized as it arrives, handed on, and dropped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dqc.calibration import FittedLayer
from dqc.checkpoint.layout import disk_name, disk_tensors
from dqc.checkpoint.lora import MergedTensor, ModelChanges, with_loras
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import Piece, ReadableTensor, pieces_of
from dqc.errors import DqcError
from dqc.layers import QuantLayer, quant_layers
from dqc.layers.weight_pieces import WeightSource, largest_magnitude, quantize_pieces, require_finite
from dqc.loading.matching import UNQUANTIZED_DTYPES, match_tensors
from dqc.quant_methods import WHOLE
from dqc.quant_methods.scales import E8M0_NAN
from dqc.quant_methods.weight import Fields, field_blocks, fields_of


@dataclass(frozen=True)
class Stream:
    # Its quantized layers are in place. Its tensors are on `meta` until they are loaded.
    model: nn.Module
    # What the files hold for each of the model's tensors, with any LoRAs merged in.
    stored: dict[str, ReadableTensor]
    # The layers that are unquantized in the files.
    to_quantize: dict[str, QuantLayer]
    # Those of them that calibration has quantized already.
    fitted: Mapping[str, FittedLayer]
    # Layer -> all the layers that share its tensor scale, because an export's reader fuses them.
    scale_groups: Mapping[str, Sequence[str]]

    @classmethod
    def match(
        cls,
        model: nn.Module,
        source: StoredModel,
        changes: ModelChanges | None = None,
        fitted: Mapping[str, FittedLayer] | None = None,
        scale_groups: Mapping[str, Sequence[str]] | None = None,
    ) -> Stream:
        to_quantize = {} if source.quantization else quant_layers(model)
        stored = with_loras(match_tensors(model, source), changes)
        return cls(model, stored, to_quantize, fitted or {}, scale_groups or {})

    @property
    def awaits_calibration(self) -> bool:
        return any(layer.spec.is_calibrated and name not in self.fitted for name, layer in self.to_quantize.items())

    @property
    def nbytes(self) -> int:
        """Of all the pieces."""
        return sum(tensor.nbytes for tensor in disk_tensors(self.model).values())

    def pieces(self, device: torch.device, round_first: bool = True) -> Iterator[Iterator[Piece]]:
        """For each source tensor, the pieces of `disk_tensors(model)` that it gives. Nothing is read until asked for.

        With `round_first`, weights are rounded to the model's dtype, as `from_pretrained` would, then quantized.
        """
        targets = disk_tensors(self.model)
        owners = {layer.weight_name(name): name for name, layer in self.to_quantize.items()}
        for name, stored in self.stored.items():
            if name in owners:
                yield self._quantized(owners[name], device, round_first)
            else:
                yield self._copied(name, stored, targets[name].dtype)

    def _copied(self, name: str, stored: ReadableTensor, dtype: torch.dtype) -> Iterator[Piece]:
        for piece in pieces_of(name, stored):
            values = piece.values.to(dtype)
            if dtype in UNQUANTIZED_DTYPES and not _is_buffer(self.model, name):  # Masks hold -inf on purpose.
                require_finite(name, values)
            elif _holds_nan_code(name, values):
                raise DqcError(f"{name} in {stored.path} holds NaN. The file is damaged: copy or download it again.")
            yield piece._replace(values=values)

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

    def _quantized(self, name: str, device: torch.device, round_first: bool) -> Iterator[Piece]:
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


def _holds_nan_code(name: str, values: Tensor) -> bool:
    """E4M3's NaNs are the largest signed and the largest unsigned byte, and E8M0's is the latter."""
    if values.dtype == torch.float8_e4m3fn:
        return bool(values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF)
    return values.dtype == torch.uint8 and name.endswith(".weight_scale") and bool(values.max() == E8M0_NAN)


def _is_buffer(model: nn.Module, name: str) -> bool:
    owner, _, field = name.rpartition(".")
    return field in model.get_submodule(owner)._buffers
