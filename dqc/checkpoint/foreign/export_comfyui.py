"""ComfyUI's own layout: one file in the maker's names and fusions, with a description of each quantized layer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from dqc.checkpoint.foreign.comfy_grouped import GROUP, METHOD_BITS, grouped_pieces, in_comfyuis_format
from dqc.checkpoint.foreign.comfy_models import DENOISERS, H3, TEXT_ENCODERS, is_pruned_away
from dqc.checkpoint.foreign.export import Inputs, LayerKind, Layout, Specs
from dqc.checkpoint.foreign.swizzle import swap_nibbles, swizzle
from dqc.checkpoint.maker_names import maker_tensors
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.models.classes import library_of
from dqc.models.roles import Role
from dqc.models.time_table import has_time_table
from dqc.planning.recipe import Recipe
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec, spec_for
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.weight import Fields

_FORMATS = {
    "fp8": "float8_e4m3fn",
    "int8": "int8_tensorwise",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "w4a8": "asym_w4a8_int8",
    "w6a8": "w6a8_int8",
}
# In a denoiser, ComfyUI's kernels for these quantize their own input, whatever the file asks for.
_INTEGER_METHODS = ("int8", *METHOD_BITS)
# ComfyUI has no config: it reads a model's sizes off these weights, so they must not be packed or padded.
_MEASURED_LAYERS = ("*_embedder", "*_embedder.*", "img_in", "txt_in", "proj_out", "audio_proj_out", "*.projector")
# The planes of a row of 6-bit codes must be aligned.
_PACKED_COLUMNS = 32


class ComfyUI(Layout):
    name = "comfyui"
    holds_time_table = True
    # A denoiser's. ComfyUI has no dynamic scale for FP8 activations.
    kinds = (
        *(LayerKind("fp8", inputs, "tensor") for inputs in (Inputs.STATIC, Inputs.UNQUANTIZED)),
        *(LayerKind("int8", rotated=rotated) for rotated in (True, False)),
        *(LayerKind("mxfp8", inputs) for inputs in (Inputs.DYNAMIC, Inputs.UNQUANTIZED)),
        *(LayerKind("nvfp4", inputs) for inputs in (Inputs.DYNAMIC, Inputs.STATIC, Inputs.UNQUANTIZED)),
        *(LayerKind(method, rotated=True) for method in METHOD_BITS),
    )

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._recipe = recipe

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        selection = dict(selection)
        for component, decisions in selection.items():
            if is_written_pruned(self._recipe, component, model := models[component]):
                selection[component] = _without_pruned_layers(model, decisions)
        amended = super().amend(selection, models)
        return {component: {name: _stored(d) for name, d in amended[component].items()} for component in amended}

    def _require_holds(self, component: str, model: nn.Module) -> None:
        require_known(component, type(model))

    def _kinds_for(self, model: nn.Module) -> tuple[LayerKind, ...]:
        if not is_text_encoder(type(model)):
            return self.kinds
        return tuple(dict.fromkeys(replace(kind, inputs=Inputs.UNQUANTIZED) for kind in self.kinds))

    def _why_unquantized(self, model: nn.Module, name: str, decision: Decision) -> str | None:
        spec = decision.spec
        assert spec is not None
        if name == "lm_head":
            return "ComfyUI renames its weight, and would lose its scales"
        is_packed = spec.weights.block_columns or spec.method in METHOD_BITS
        if is_packed and any(fnmatchcase(name, glob) for glob in _MEASURED_LAYERS):
            return "ComfyUI reads the model's sizes from its shape"
        if spec.method in _INTEGER_METHODS and decision.role is Role.MODULATION:
            return f"modulation, which ComfyUI would not run weight-only in {spec.method}"
        return super()._why_unquantized(model, name, decision)

    def _amended(self, model: nn.Module, name: str, decision: Decision) -> Decision:
        if (spec := decision.spec) is None:
            return decision
        why = decision.why
        if spec.method == "w4a8" and decision.role is Role.MODULATION:
            spec = spec_for("fp8", "none", granularity="tensor")
            why += "; fp8, which ComfyUI can run weight-only"
        elif spec.method in METHOD_BITS and model.get_parameter(f"{name}.weight").shape[1] % _PACKED_COLUMNS:
            spec = replace(spec, method="int8", weights=spec.weights.decoded)
            why += f"; int8, since ComfyUI packs {_PACKED_COLUMNS} inputs at a time"
        if is_text_encoder(type(model)) and LayerKind.of(spec).inputs is Inputs.DYNAMIC:
            spec, why = replace(spec, activations=None), f"{why}; weight-only, as ComfyUI runs text encoders"
        if spec.method == "fp8" and LayerKind.of(spec).inputs is Inputs.DYNAMIC:
            if self._asks_for_activations:
                self._refuse("fp8 activations without static_activations, since ComfyUI would clip them at ±448")
            spec = replace(spec, activations=None)
            why += "; weight-only, since ComfyUI clips FP8 inputs unless static_activations scales them"
        return super()._amended(model, name, replace(decision, spec=spec, why=why))

    def _fusions(self, model: nn.Module, specs: Specs) -> Iterable[list[str]]:
        weights = (parts for name, parts in maker_tensors(model).items() if name.endswith(".weight"))
        return (list(dict.fromkeys(part.name.removesuffix(".weight") for part in parts)) for parts in weights)


def is_text_encoder(model_class: type) -> bool:
    return library_of(model_class) == "transformers"


def is_written_pruned(recipe: Recipe, component: str, model: nn.Module) -> bool:
    """Pruning is ComfyUI's way to fold the modulation."""
    return type(model).__name__ == H3 and (recipe.folds(component) or has_time_table(model))


def _without_pruned_layers(model: nn.Module, decisions: dict[str, Decision]) -> dict[str, Decision]:
    why = "ComfyUI's pruned file has a table of the time"
    pruned = [name for name, decision in decisions.items() if decision.spec and is_pruned_away(model, name)]
    return decisions | {name: replace(decisions[name], spec=None, why=why) for name in pruned}


def require_known(component: str, model_class: type) -> None:
    if model_class.__name__ not in DENOISERS | TEXT_ENCODERS:
        known = TEXT_ENCODERS if is_text_encoder(model_class) else DENOISERS
        raise DqcError(
            f"dqc writes ComfyUI's files for {', '.join(dict.fromkeys(known.values()))}, and "
            f"{component or 'this model'} is a {model_class.__name__}. Leave it out, or write --format dqc."
        )


def _stored(decision: Decision) -> Decision:
    if decision.spec is None or decision.spec.method not in METHOD_BITS:
        return decision
    why = f"{decision.why}; in ComfyUI's {decision.spec.method.upper()}"
    return replace(decision, spec=in_comfyuis_format(decision.spec), why=why)


def layer_pieces(name: str, spec: QuantSpec, shape: Sequence[int], bands: Iterable[Fields]) -> Iterator[Piece]:
    """One of the maker's layers, from bands of its quantized rows in order. One band on `meta` gives the shapes."""
    if spec.method in METHOD_BITS:
        yield from grouped_pieces(name, spec.weights.bits, bands)
    else:
        yield from _scaled_pieces(name, spec, shape, bands)
    description = json.dumps(_description(spec, shape[1])).encode()
    yield Piece(f"{name}.comfy_quant", 0, torch.tensor(list(description), dtype=torch.uint8))


def _scaled_pieces(name: str, spec: QuantSpec, shape: Sequence[int], bands: Iterable[Fields]) -> Iterator[Piece]:
    (rows, columns), is_packed = shape, spec.method == "nvfp4"
    # comfy-kitchen pads a weight that has block scales to whole blocks, in both directions.
    block = spec.weights.block_columns or 1
    width = (columns + -columns % block) // (2 if is_packed else 1)
    written = 0
    for fields in bands:
        codes = fields["weight_codes"]
        if not written:  # Swizzling needs them all. Kept band by band, they would pin freed memory in the heap.
            scales = codes.new_empty(rows, fields["weight_scale"].shape[1], dtype=fields["weight_scale"].dtype)
        padding = 0, width - codes.shape[1], 0, -rows % block if written + len(codes) == rows else 0
        padded = F.pad(swap_nibbles(codes) if is_packed else codes.view(torch.uint8), padding)
        yield Piece(f"{name}.weight", written * width, padded.view(codes.dtype))
        scales[written : written + len(codes)] = fields["weight_scale"]
        written += len(codes)
    scales = scales[0, 0] if spec.weights.is_per_tensor else scales
    yield Piece(f"{name}.weight_scale", 0, swizzle(scales) if block > 1 else scales)
    for field in ("weight_scale_2", "input_scale"):
        if field in fields:
            yield Piece(f"{name}.{field}", 0, fields[field].reshape(()))


def _description(spec: QuantSpec, columns: int) -> dict[str, Any]:
    description: dict[str, Any] = {"format": _FORMATS[spec.method]}
    if group := group_for(spec.weights.rotation, columns):
        description |= {"convrot": True, "convrot_groupsize": group}
    if spec.method in METHOD_BITS:
        description["group_size"] = GROUP
    if spec.activations is None:
        description["full_precision_matrix_mult"] = True
    return description
