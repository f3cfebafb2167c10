"""Read another tool's tensors as one model. Each is used, or ignored under a rule stated here, or named in an error.

First each layer's codes and scales become one weight. Then the weights get the model's names, which may split fused
ones. Last, a layer keeps its codes if dqc can run them there, and is dequantized if not.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from dqc.checkpoint.foreign import bfl, comfy, layers, layouts, llama_cpp, lookalikes, modelopt, renaming
from dqc.checkpoint.foreign.weights import Dequantized, QuantizedWeight, Tensors
from dqc.checkpoint.layout import COMPUTE_DTYPES, QuantizationConfig, tied_names
from dqc.checkpoint.lazy_tensors import mapped, reshaped, runs_of
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import ReadableTensor, commonest_dtype, read_metadata, some_names
from dqc.errors import DqcError
from dqc.io.text import parse_json
from dqc.layers import REPLACEMENTS
from dqc.models import classes, structure
from dqc.models.classes import CONFIG_KEY
from dqc.models.time_table import ROWS_KEY, with_negatives

TIME_TABLE = "adaln_t_table"


@dataclasses.dataclass(frozen=True)
class ForeignModel(StoredModel):
    # By name, the weights that dqc runs as INT8 and the file packs in fewer bits.
    unpacked: dict[str, QuantizedWeight] = dataclasses.field(default_factory=dict)


def read_model(
    tensors: Tensors, model_class: Any, config: dict[str, Any], origin: Path, prefix: str = ""
) -> StoredModel:
    """`origin` is a model's folder or a single file, and `prefix` that of a bundle's part."""
    if table := next((name for name in tensors if name.endswith(TIME_TABLE)), None):
        tensors, config = _with_time_table(tensors, config, table)
    model = classes.build_on_meta(model_class, config, stored=tensors)
    tensors, file_notes = llama_cpp.with_model_names(tensors, model)
    weights = decode(tensors, config, origin, is_weight_only=classes.library_of(model_class) == "transformers")
    named, overlooked = renaming.with_model_names(weights, model, prefix)
    if (unpadded := _without_padding(weights, named, model)) != weights:
        weights = unpadded
        named, overlooked = renaming.with_model_names(weights, model, prefix)
    buffers = renaming.computed_buffers(named, model)
    if buffers:
        _require_computable(list(buffers), model, config, origin)
    named = _fitted(named, model) | buffers
    _require_all_used(model, named, overlooked, origin)

    state = model.state_dict()
    named = {name: tensor for name, tensor in named.items() if name in state}
    kept = dict(_kept_codes(named, model))
    in_use = {id(source_of(named[name])) for name in kept}
    dequantized = [w for w in weights.values() if isinstance(w, Dequantized | QuantizedWeight) and id(w) not in in_use]
    dtype, notes = _compute_dtype(weights, dequantized), [*file_notes, *_notes(origin.name, dequantized, kept)]
    unrounded = {w.label for w in dequantized if isinstance(w, Dequantized) and w.host_rounds_inputs}
    specs = {name.removesuffix(".weight"): weight.spec for name, weight in kept.items()}
    for name, weight in kept.items():
        del named[name]
        named |= weight.on_disk(name.removesuffix(".weight"))
    quantization = QuantizationConfig(dtype, specs) if specs else None
    return ForeignModel(
        model_class,
        origin,
        config,
        quantization,
        named,
        dtype,
        tuple(notes),
        unrounded_formats=tuple(sorted(unrounded)),
        unpacked={name: weight for name, weight in kept.items() if weight.unpacked_from},
    )


def decode(tensors: Tensors, config: dict[str, Any], origin: Path, is_weight_only: bool = False) -> Tensors:
    """One tensor for each of the unquantized model's, still under the file's names."""
    own = {name: tensor for name, tensor in tensors.items() if not comfy.is_description(name)}
    lookalikes.require_known_kind(own)
    modelopt.require_real_quantization(own, origin)
    if config.get(CONFIG_KEY) is not None:
        return layers.decode(own, layouts.layer_reader(config[CONFIG_KEY], own, origin / "config.json"))
    if len(own) == len(tensors) and layers.quantized_layers(own) and (stated := _config_in_header(origin)):
        return layers.decode(own, layouts.layer_reader(stated, own, origin))
    described = comfy.ComfyLayers.of(tensors, is_weight_only)
    is_bfls = not described.descriptions and not described.metadata and bfl.has_its_layout(own)
    return layers.decode(own, bfl.read_layer if is_bfls else described.read)


def _with_time_table(tensors: Tensors, config: dict[str, Any], table: str) -> tuple[Tensors, dict[str, Any]]:
    """A pruned MiniMax-H3, as `TimeTable` runs it."""
    modulations = {name: tensor for name, tensor in tensors.items() if name.endswith("adaln_proj.linear.weight")}
    if any(len(part.shape) != 2 or part.dtype.itemsize < 2 for part in (tensors[table], *modulations.values())):
        raise DqcError(
            f"The {TIME_TABLE} of {tensors[table].path}, or a layer that reads it, is no unquantized matrix. "
            "Use a file that keeps those in 16 or 32 bits."
        )
    rows, coordinates = tensors[table].shape
    renamed = {name.replace(TIME_TABLE, "time_embedder.table"): tensor for name, tensor in tensors.items()}
    for name, weight in modulations.items():
        renamed[name] = mapped(weight, with_negatives, weight.dtype, (weight.shape[0], 2 * weight.shape[1]))
    return renamed, config | {ROWS_KEY: rows, "time_embed_dim": 2 * coordinates}


def _config_in_header(origin: Path) -> Any:
    """ModelOpt's single files carry their quantization_config there."""
    if not origin.is_file() or origin.suffix.lower() != ".safetensors":
        return None
    try:
        return parse_json(read_metadata(origin).get(CONFIG_KEY, "null"))
    except ValueError as error:
        raise DqcError(f"The {CONFIG_KEY} in the header of {origin} is damaged. Export it again.") from error


def source_of(tensor: ReadableTensor) -> ReadableTensor:
    return runs[0].base if (runs := runs_of(tensor, 0, tensor.numel)) else tensor


def _without_padding(weights: Tensors, named: Tensors, model: Any) -> Tensors:
    """Only the layers that a stored weight is split into tell its true size."""
    state, sizes = model.state_dict(), dict[int, tuple[int, int]]()
    for name in named.keys() & state.keys():
        if isinstance(source := source_of(named[name]), QuantizedWeight) and state[name].ndim > 1:
            rows, _ = sizes.get(id(source), (0, 0))
            sizes[id(source)] = rows + state[name].shape[0], state[name].shape[1:].numel()
    return {
        name: weight.without_padding(*sizes[id(weight)])
        if isinstance(weight, QuantizedWeight) and id(weight) in sizes
        else weight
        for name, weight in weights.items()
    }


def _fitted(named: Tensors, model: Any) -> Tensors:
    fitted = dict(named)
    for name, wanted in model.state_dict().items():
        if (tensor := named.get(name)) and tensor.shape != wanted.shape:
            if not _is_stored_form(tensor.shape, wanted.shape):
                raise renaming.misfit(named, model, f"{name} is {list(tensor.shape)}, not {list(wanted.shape)}")
            fitted[name] = reshaped(tensor, wanted.shape)
    return fitted


def _is_stored_form(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Formats that need matrices flatten kernels. GGUF drops sizes of 1, and joins a 3-D kernel's first two."""
    forms = [wanted, (*wanted[:1], math.prod(wanted[1:]))]
    if len(wanted) == 5:
        forms.append((wanted[0] * wanted[1], *wanted[2:]))
    return _squeezed(stored) in map(_squeezed, forms)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _require_computable(absent: list[str], model: Any, config: dict[str, Any], origin: Path) -> None:
    """A constructor computes a position table. Statistics it only fills with a constant, and some buffers at random."""
    again = classes.build_on_meta(type(model), config)
    for name in absent:
        buffer = model.get_buffer(name)
        is_constant = buffer.is_floating_point() and buffer.numel() > 1 and buffer.min() == buffer.max()
        if is_constant or not torch.equal(buffer, again.get_buffer(name)):
            raise DqcError(f"{origin} lacks {name}, which the model cannot compute. Start from the original weights.")


def _require_all_used(model: Any, named: Tensors, overlooked: list[str], origin: Path) -> None:
    if surplus := classes.unexplained(model, {*named, *overlooked} - model.state_dict().keys()):
        raise DqcError(
            f"{origin} holds {some_names(surplus)}, which its config does not explain: {type(model).__name__} has no "
            "place for that. For a single file, check --config (config=); otherwise start from the original weights."
        )


def _kept_codes(named: Tensors, model: Any) -> Iterator[tuple[str, QuantizedWeight]]:
    """Not in a layer that a diffusers model keeps in FP32: Wan casts its timestep to that layer's stored dtype."""
    modules = dict(model.named_modules())
    tied = {name for names in tied_names(model) if len(names) > 1 for name in names}
    has_islands = classes.library_of(type(model)) == "diffusers"
    for name, tensor in named.items():
        layer, _, field = name.rpartition(".")
        source = source_of(tensor)
        can_replace = field == "weight" and type(modules.get(layer)) in REPLACEMENTS and name not in tied
        if (
            not isinstance(source, QuantizedWeight)
            or not can_replace
            or tensor.numel != tensor.shape[0] * source.columns
        ):
            continue
        is_island = has_islands and structure.is_fp32_island(model, name)
        if not is_island and (weight := source.select(runs_of(tensor, 0, tensor.numel))):
            yield name, weight


def _compute_dtype(weights: Tensors, dequantized: Sequence[ReadableTensor]) -> torch.dtype:
    if 2 * sum(weight.numel for weight in dequantized) > sum(weight.numel for weight in weights.values()):
        return torch.bfloat16  # The few others, mostly norms in FP32, say nothing of the model's dtype.
    plain = (weight for weight in weights.values() if not isinstance(weight, Dequantized | QuantizedWeight))
    return commonest_dtype(plain, COMPUTE_DTYPES.values())


def _notes(
    file: str, dequantized: Sequence[Dequantized | QuantizedWeight], kept: dict[str, QuantizedWeight]
) -> Iterator[str]:
    def counted(labels: list[str]) -> str:
        return ", ".join(f"{count} × {label}" for label, count in Counter(labels).most_common())

    if labels := [weight.label for weight in dequantized if len(weight.shape) > 1]:
        yield (
            f"{file}: weights that dqc does not run as stored are dequantized ({counted(labels)}). They keep the "
            "file's values, but take the memory of unquantized weights, and their activations are not quantized."
            + ("" if kept else " A method such as int8 would quantize them again.")
        )
    if unpacked := [weight.unpacked_from for weight in kept.values() if weight.unpacked_from]:
        yield (
            f"{file}: packed weights are dequantized to the INT8 values that ComfyUI multiplies ({counted(unpacked)}). "
            "The results are the same, but each weight takes a whole byte."
        )
