"""The memory that a quantized layer takes for a moment, beyond what the unquantized one would."""

from __future__ import annotations

from torch import nn

from dqc.quant_methods import QuantSpec
from dqc.tools.fit.activations import Product

# Bytes for each value, counted from the FP32 tensors that the torch code holds at once.
ROTATING, QUANTIZING, RESCALING, DECODING = 13, 9, 8, 6
# Triton's kernels hold none of those, but a small product may be left to torch's, where those are as fast.
MOST_BESIDE_TRITON = 256 * 10**6


def scratch_bytes(layer: nn.Linear | nn.Conv2d, spec: QuantSpec, product: Product, has_triton: bool) -> int:
    weights = layer.weight.numel()
    if spec.activations is None:
        rotated_input = 2 * product.inputs if spec.weights.rotation and isinstance(layer, nn.Linear) else 0
        return DECODING * weights + rotated_input
    # The input's codes, and a trellis-coded weight decoded to INT8.
    codes = product.inputs + (weights if spec.weights.trellis else 0)
    # The output is among the bytes that are alive, but is not made until later.
    quantizing = (ROTATING if spec.weights.rotation else QUANTIZING) * product.inputs - 2 * product.outputs
    has_integer_sums = spec.activations.element == "int8"
    in_torch = max(quantizing, codes + (RESCALING * product.outputs if has_integer_sums else 0))
    return max(codes, min(in_torch, MOST_BESIDE_TRITON)) if has_triton else in_torch
