"""Quantized attention in plain torch, in the manner of SageAttention. It defines the result of the Triton kernel.

Q and K get a Hadamard rotation and one INT8 scale for each token. K's mean is removed first, which a softmax cannot
see. P·V is in 16 bits (`int8`) or in FP8 (`fp8`), with FP32 sums.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from dqc.quant_methods.scheme import narrow_to

LOG2_E = math.log2(math.e)
# A tensor core multiplies no fewer INT8 values, and a larger Hadamard matrix would not fit in its shared memory.
LEAST_WIDTH, WIDEST_GROUP = 32, 128
SMALLEST_SCALE = 2.0**-126
# A mask's most negative finite value must stay finite in base 2.
LOWEST_BIAS = -1e30
# Probabilities are raised by 2 to this power before FP8, to use its range.
FP8_GAIN = 8
FP8_LARGEST = 448.0
# How many scores are held at once.
CHUNK = 1 << 22


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, mode: str
) -> Tensor:
    """Operands are [batch, heads, tokens, width], and the mask broadcasts. Returns [batch, tokens, heads, width]."""
    batch, heads, queries, width = query.shape
    keys, repeats = key.shape[2], heads // key.shape[1]
    query_codes, query_scales = _int8(_rotate(query))
    key_codes, key_scales = _int8(_rotate(key) - _rotate(key_mean(key, mask)))
    query_scales *= logit_scale(scale, width)
    sixteen_bits = torch.float16 if value.dtype == torch.float16 else torch.bfloat16
    scales = value.new_ones(1, key.shape[1], 1, 1, dtype=torch.float32)
    if mode == "fp8":
        scales = value_scales(value, mask)
    values = _fp8(value / scales) if mode == "fp8" else value.to(sixteen_bits).float()
    if repeats > 1:
        shared = key_codes, key_scales, values, scales
        key_codes, key_scales, values, scales = (tensor.repeat_interleave(repeats, 1) for tensor in shared)

    out = query.new_empty(batch, queries, heads, value.shape[3])
    step = max(CHUNK // (batch * heads * keys), 1)
    for rows in (slice(start, start + step) for start in range(0, queries, step)):
        logits = (query_codes[:, :, rows] @ key_codes.mT).mul_(key_scales.mT).mul_(query_scales[:, :, rows])
        if mask is not None:
            logits += mask_bias(mask.expand(-1, -1, queries, -1)[:, :, rows])
        if is_causal:
            places = torch.arange(max(queries, keys), device=query.device)
            logits.masked_fill_(places[:keys] > places[:queries][rows, None], -math.inf)
        highest = logits.amax(-1, keepdim=True).clamp_min(2 * LOWEST_BIAS)
        if mode == "fp8":
            # A whole power of two, so that a kernel which knows only the highest so far rounds alike.
            weights = rounded = _fp8(logits.sub_(highest.ceil()).add_(FP8_GAIN).exp2_())
        else:
            weights = logits.sub_(highest).exp2_()
            rounded = weights.to(sixteen_bits).float()
        total = weights.sum(-1, keepdim=True).clamp_min(SMALLEST_SCALE)  # A fully masked row gives zeros.
        out[:, rows] = narrow_to(rounded @ values / total * scales, out.dtype).transpose(1, 2)
    return out


def padded_width(width: int) -> int:
    return max(1 << (width - 1).bit_length(), LEAST_WIDTH)


def rotation_group(width: int) -> int:
    """A wider head leaves the kernel fewer registers for the matrix."""
    return padded_width(width) if width <= WIDEST_GROUP else WIDEST_GROUP // 2


def logit_scale(scale: float, width: int) -> float:
    """It gives logits in base 2, and undoes the gain of a Hadamard matrix whose entries are ±1."""
    return scale * LOG2_E / rotation_group(width)


def key_mean(key: Tensor, mask: Tensor | None) -> Tensor:
    """Over the keys that some query sees, since padding may hold anything."""
    if mask is None:
        return key.mean(2, keepdim=True, dtype=torch.float32).to(key.dtype)
    seen = _seen_keys(mask, key.shape[2])
    total = torch.where(seen, key, 0).sum(2, keepdim=True, dtype=torch.float32)
    return (total / seen.sum(2, keepdim=True).clamp_min(1)).to(key.dtype)


def value_scales(value: Tensor, mask: Tensor | None) -> Tensor:
    """One for each channel of each head, over the keys that some query sees. The others saturate."""
    if mask is not None:
        value = torch.where(_seen_keys(mask, value.shape[2]), value, 0)
    amax = torch.linalg.vector_norm(value, math.inf, 2, keepdim=True).float()
    return (amax / FP8_LARGEST).clamp_min(SMALLEST_SCALE)


def _seen_keys(mask: Tensor, keys: int) -> Tensor:
    """[batch, 1, keys, 1]"""
    seen = mask.amax((1, 2), keepdim=True).mT.expand(-1, -1, keys, -1)
    return seen > -1000 if seen.is_floating_point() else seen


def _rotate(tokens: Tensor) -> Tensor:
    width = tokens.shape[-1]
    matrix, pair = tokens.new_ones(1, 1, dtype=torch.float32), torch.tensor([[1.0, 1], [1, -1]], device=tokens.device)
    while len(matrix) < rotation_group(width):
        matrix = torch.kron(pair, matrix)
    padded = F.pad(tokens.float(), (0, padded_width(width) - width))
    return (padded.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def _int8(tokens: Tensor) -> tuple[Tensor, Tensor]:
    scales = (tokens.abs().amax(-1, keepdim=True) / 127).clamp_min(SMALLEST_SCALE)
    return (tokens / scales).round_(), scales


def _fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).float()


def mask_bias(mask: Tensor) -> Tensor:
    """What the mask adds to the logits, in base 2."""
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -math.inf)
    return torch.where(mask == -math.inf, -math.inf, mask.float().clamp_min(LOWEST_BIAS) * LOG2_E)
