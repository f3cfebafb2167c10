"""Pair each tensor that a model needs with one in its files, or say why the two do not belong together."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch
from torch import Tensor, nn

from dqc.checkpoint.configs import with_current_names
from dqc.checkpoint.layout import COMPUTE_DTYPES, disk_fields, disk_name, disk_tensors, tied_names
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import ReadableTensor, some_names
from dqc.errors import DqcError
from dqc.layers import QuantLayer, quant_layers
from dqc.models import classes

logger = logging.getLogger(__name__)

UNQUANTIZED_DTYPES = (*COMPUTE_DTYPES.values(), torch.float64)


def match_tensors(model: nn.Module, source: StoredModel) -> dict[str, ReadableTensor]:
    """A quantized layer needs its codes and scales from a quantized source, and its weight from any other."""
    wanted, layers = disk_tensors(model), quant_layers(model)
    fields = {key for name, layer in layers.items() for key in disk_fields(name, layer.spec, layer.fields)}
    found = dict(source.tensors) if source.needs_dqc else with_current_names(model, source.tensors)
    if source.quantization:
        _restore_true_dtypes(found, wanted, layers)
    else:
        wanted = {name: tensor for name, tensor in wanted.items() if name not in fields}
        wanted |= {layer.weight_name(name): layer.weight for name, layer in layers.items()}
    for first, *others in tied_names(model):
        for alias in found.keys() & others:
            found.setdefault(first, found.pop(alias))
    _require_agreement(wanted, found, source, exact=fields if source.quantization else set())
    return {name: found[name] for name in wanted}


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
        castable = name not in exact and tensor.dtype in UNQUANTIZED_DTYPES and stored.dtype in UNQUANTIZED_DTYPES
        if stored.shape != tensor.shape or (stored.dtype != tensor.dtype and not castable):
            raise DqcError(
                f"{name} in {source.origin} is {stored.dtype} {list(stored.shape)}, but should be "
                f"{tensor.dtype} {list(tensor.shape)}. {cure}"
            )
