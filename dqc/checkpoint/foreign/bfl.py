"""Black Forest Labs' own files: `fp8r`, which is E4M3 with a scale for each row, and `nvfp4` in ModelOpt's layout.

At most a word in the header describes them. Their NVFP4 has the shapes of ComfyUI's, with its nibbles and scales in
another order. So without that word, a file whose scales are seen to be swizzled is not taken for theirs.
"""

from __future__ import annotations

import torch

from dqc.checkpoint.foreign import nvfp4_scales
from dqc.checkpoint.foreign.layers import Usage, quantized_layers, scaled_weight
from dqc.checkpoint.foreign.weights import Tensors
from dqc.checkpoint.tensor_files import ReadableTensor, read_metadata

HEADER_KEY, SCHEMES = "quantization", ("fp8r", "nvfp4")


def has_its_layout(tensors: Tensors) -> bool:
    """For tensors that no config and none of ComfyUI's markers describes."""
    layers = list(quantized_layers(tensors).values())
    if not layers or (path := next(iter(layers[0].values())).path).suffix.lower() == ".gguf":
        return False
    if read_metadata(path).get(HEADER_KEY) in SCHEMES:
        return True
    is_alike = all(_is_fp8r(fields) or _is_nvfp4(fields) for fields in layers)
    return is_alike and not nvfp4_scales.are_swizzled(layers)


def read_layer(layer: str, fields: Tensors) -> ReadableTensor:
    is_static = fields["weight_codes"].dtype == torch.uint8 or "input_scale" in fields
    return scaled_weight(layer, fields, Usage("static" if is_static else "dynamic"))


def _is_fp8r(fields: Tensors) -> bool:
    """dqc's own row scales, whose codes may be rotated, are a column and not a vector."""
    if fields.keys() != {"weight_codes", "weight_scale"}:
        return False
    codes, scales = fields["weight_codes"], fields["weight_scale"]
    return codes.dtype == torch.float8_e4m3fn and scales.shape == codes.shape[:1]


def _is_nvfp4(fields: Tensors) -> bool:
    return nvfp4_scales.is_nvfp4_matrix(fields) and "input_scale" in fields
