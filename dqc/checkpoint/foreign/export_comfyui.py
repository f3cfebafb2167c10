"""ComfyUI's own layout: one file in the maker's names and fusions, with a description of each quantized layer."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqc.checkpoint.foreign.export import Layout, Specs
from dqc.checkpoint.foreign.export_kinds import Inputs, LayerKind
from dqc.checkpoint.foreign.flags import MODEL_FLAGS
from dqc.checkpoint.foreign.swizzle import swap_nibbles, swizzle
from dqc.checkpoint.maker_names import maker_tensors
from dqc.checkpoint.tensor_files import Piece
from dqc.errors import DqcError
from dqc.planning import structure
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
    kinds = (
        *(LayerKind("fp8", inputs, "tensor") for inputs in (Inputs.DYNAMIC, Inputs.STATIC, Inputs.UNQUANTIZED)),
        *(LayerKind("int8", inputs, rotated=True) for inputs in (Inputs.DYNAMIC, Inputs.UNQUANTIZED)),
        *(LayerKind(method, inputs) for method in ("int8", "mxfp8") for inputs in (Inputs.DYNAMIC, Inputs.UNQUANTIZED)),
        *(LayerKind("nvfp4", inputs) for inputs in (Inputs.DYNAMIC, Inputs.STATIC, Inputs.UNQUANTIZED)),
    )

    def amend(self, selection: Selection, models: Mapping[str, nn.Module]) -> Selection:
        for component, model in models.items():
            if structure.is_denoiser(component) and type(model).__name__ not in FAMILIES:
                raise DqcError(
                    f"dqc writes ComfyUI's files for {', '.join(dict.fromkeys(FAMILIES.values()))}, and this model is "
                    f"a {type(model).__name__}. Write --format dqc."
                )
        return super().amend(selection, models)

    def _why_unquantized(self, model: nn.Module, name: str, decision: Decision) -> str | None:
        has_block_scales = decision.spec is not None and decision.spec.weights.block_columns
        if has_block_scales and any(fnmatchcase(name, glob) for glob in _MEASURED_LAYERS):
            return "ComfyUI reads the model's sizes from its shape"
        return super()._why_unquantized(model, name, decision)

    def _require_fit(self, model: nn.Module, specs: Specs) -> None:
        weights = (parts for name, parts in maker_tensors(model).items() if name.endswith(".weight"))
        fusions = [list(dict.fromkeys(part.name.removesuffix(".weight") for part in parts)) for parts in weights]
        self._require_alike(fusions, specs)
        for layers in (layers for layers in fusions if len(layers) > 1):
            own = [spec for name in layers if (spec := specs.get(name))]
            if len({spec.weights.rotation for spec in own}) > 1:
                self._refuse(f"{' and '.join(layers)} rotated differently, because its reader fuses them")
            if any(spec.gptq and spec.weights.has_tensor_scale for spec in own):
                self._refuse(f"gptq with {own[0].method}, since {' and '.join(layers)} must share one scale there")


def flag_tensors(model: Any) -> dict[str, Tensor]:
    """What diffusers keeps in the config, and ComfyUI learns from the presence of an empty tensor."""
    return {flag: torch.empty(0) for flag, setting in MODEL_FLAGS.items() if model.config.get(setting)}


def layer_pieces(name: str, spec: QuantSpec, shape: tuple[int, int], bands: Iterable[Fields]) -> Iterator[Piece]:
    """One of the maker's layers, from bands of its quantized rows in order. One band on `meta` gives the shapes."""
    (rows, columns), is_packed = shape, spec.method == "nvfp4"
    # comfy-kitchen pads a weight that has block scales to whole blocks, in both directions.
    block = spec.weights.block_columns or 1
    width = (columns + -columns % block) // (2 if is_packed else 1)
    written, scale_bytes = 0, []
    for fields in bands:
        codes, scales = fields["weight_codes"], fields["weight_scale"]
        padding = 0, width - codes.shape[1], 0, -rows % block if written + len(codes) == rows else 0
        padded = F.pad(swap_nibbles(codes) if is_packed else codes.view(torch.uint8), padding)
        yield Piece(f"{name}.weight", written * width, padded.view(codes.dtype))
        written += len(codes)
        scale_bytes.append(scales.view(torch.uint8))
    scales = scales.reshape(()) if spec.weights.is_per_tensor else torch.cat(scale_bytes).view(scales.dtype)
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
