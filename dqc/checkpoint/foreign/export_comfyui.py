"""ComfyUI's own layout: one file in the maker's names and fusions, with a description of each quantized layer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.checkpoint.foreign.bundles import MODEL_FLAGS
from dqc.checkpoint.foreign.export import Inputs, LayerKind, Layout, Specs
from dqc.checkpoint.foreign.swizzle import swap_nibbles, swizzle
from dqc.checkpoint.maker_names import maker_tensors
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.models.components import is_denoiser
from dqc.models.roles import Role
from dqc.planning.selection import Decision, Selection
from dqc.quant_methods import QuantSpec
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.weight import Fields

FAMILIES = {
    "FluxTransformer2DModel": "FLUX.1",
    "Flux2Transformer2DModel": "FLUX.2",
    "QwenImageTransformer2DModel": "Qwen-Image",
    "ZImageTransformer2DModel": "Z-Image",
    "WanTransformer3DModel": "Wan",
    "WanVACETransformer3DModel": "Wan",
}
_FORMATS = {"fp8": "float8_e4m3fn", "int8": "int8_tensorwise", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
# ComfyUI has no config: it reads a model's sizes off these weights, so they must not be packed or padded.
_MEASURED_LAYERS = ("*_embedder", "*_embedder.*", "img_in", "txt_in", "proj_out")


class ComfyUI(Layout):
    name = "comfyui"
    # ComfyUI has no dynamic scale for FP8 activations, and always quantizes those of an INT8 layer.
    kinds = (
        *(LayerKind("fp8", inputs, "tensor") for inputs in (Inputs.STATIC, Inputs.UNQUANTIZED)),
        *(LayerKind("int8", rotated=rotated) for rotated in (True, False)),
        *(LayerKind("mxfp8", inputs) for inputs in (Inputs.DYNAMIC, Inputs.UNQUANTIZED)),
        *(LayerKind("nvfp4", inputs) for inputs in (Inputs.DYNAMIC, Inputs.STATIC, Inputs.UNQUANTIZED)),
    )

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        for component, model in models.items():
            if is_denoiser(component, model) and type(model).__name__ not in FAMILIES:
                raise DqcError(
                    f"dqc writes ComfyUI's files for {', '.join(dict.fromkeys(FAMILIES.values()))}, and this model is "
                    f"a {type(model).__name__}. Write --format dqc."
                )
        return super().amend(selection, models)

    def _why_unquantized(self, model: nn.Module, name: str, decision: Decision) -> str | None:
        has_block_scales = decision.spec is not None and decision.spec.weights.block_columns
        if has_block_scales and any(fnmatchcase(name, glob) for glob in _MEASURED_LAYERS):
            return "ComfyUI reads the model's sizes from its shape"
        if decision.spec and decision.spec.method == "int8" and decision.role is Role.MODULATION:
            return "modulation, which ComfyUI would not run weight-only in int8"
        return super()._why_unquantized(model, name, decision)

    def _amended(self, model: nn.Module, name: str, decision: Decision) -> Decision:
        spec = decision.spec
        if spec and spec.method == "fp8" and LayerKind.of(spec).inputs is Inputs.DYNAMIC:
            if self._asks_for_activations:
                self._refuse("fp8 activations without static_activations, since ComfyUI would clip them at ±448")
            why = f"{decision.why}; weight-only, since ComfyUI clips FP8 inputs unless static_activations scales them"
            decision = replace(decision, spec=replace(spec, activations=None), why=why)
        return super()._amended(model, name, decision)

    def _fusions(self, model: nn.Module, specs: Specs) -> Iterable[list[str]]:
        weights = (parts for name, parts in maker_tensors(model).items() if name.endswith(".weight"))
        return (list(dict.fromkeys(part.name.removesuffix(".weight") for part in parts)) for parts in weights)


def flag_tensors(model: Any) -> dict[str, Tensor]:
    """What diffusers keeps in the config, and ComfyUI learns from the presence of an empty tensor."""
    return {flag: torch.empty(0) for flag, setting in MODEL_FLAGS.items() if model.config.get(setting)}


def layer_pieces(name: str, spec: QuantSpec, shape: Sequence[int], bands: Iterable[Fields]) -> Iterator[Piece]:
    """One of the maker's layers, from bands of its quantized rows in order. One band on `meta` gives the shapes."""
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
    description = json.dumps(_description(spec, columns)).encode()
    yield Piece(f"{name}.comfy_quant", 0, torch.tensor(list(description), dtype=torch.uint8))


def _description(spec: QuantSpec, columns: int) -> dict[str, Any]:
    description: dict[str, Any] = {"format": _FORMATS[spec.method]}
    if group := group_for(spec.weights.rotation, columns):
        description |= {"convrot": True, "convrot_groupsize": group}
    if spec.activations is None:
        description["full_precision_matrix_mult"] = True
    return description
