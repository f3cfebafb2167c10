"""Fused quantized attention: FlashAttention's online softmax on INT8 Q·K. The twin is `kernels.attention`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from dqc.kernels import attention
from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.launch import card_of, launch

# The operands' quantizers, which take one pass each, fill whole tiles, so that attention loads them with no bounds.
TOKENS = 64

LOG2_E, LOWEST_BIAS = tl.constexpr(attention.LOG2_E), tl.constexpr(attention.LOWEST_BIAS)
FP8_GAIN = tl.constexpr(attention.FP8_GAIN)


@triton.jit
def _load_tile(source, heads, tokens, batch_stride, head_stride, token_stride, WIDTH, PADDED, TOKENS):
    """This program's head among all samples' heads, its tokens, and their values [TOKENS, PADDED]."""
    tiles = tl.cdiv(tokens, TOKENS)
    head, t = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)
    c = tl.arange(0, PADDED)[None, :]
    start = source + head // heads * batch_stride + head % heads * head_stride
    return head, t, tl.load(start + t.to(tl.int64)[:, None] * token_stride + c, (t[:, None] < tokens) & (c < WIDTH), 0)


@triton.jit
def _rotate(values, GROUP: tl.constexpr):
    """Products with ±1 are exact, so a 16-bit tensor core loses nothing."""
    shared = tl.arange(0, GROUP)[:, None] & tl.arange(0, GROUP)[None, :]
    shared ^= shared >> 4
    hadamard = (1 - 2 * (0x6996 >> (shared & 15) & 1)).to(tl.float32).to(values.dtype)  # The parity of the shared bits.
    return tl.reshape(tl.dot(tl.reshape(values, (values.numel // GROUP, GROUP)), hadamard), values.shape)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _int8_tokens(
    codes, scales, source, mean, heads, tokens, batch_stride, head_stride, token_stride,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    head, t, tile = _load_tile(source, heads, tokens, batch_stride, head_stride, token_stride, WIDTH, PADDED, TOKENS)
    values, c = _rotate(tile, GROUP), tl.arange(0, PADDED)[None, :]
    if mean is not None:
        values -= _rotate(tl.broadcast_to(tl.load(mean + head * WIDTH + c, c < WIDTH, 0), tile.shape), GROUP)
    amax = tl.max(numbers.magnitude_bits(values), 1).to(tl.float32, bitcast=True)
    scale = numbers.fp32_scale(amax, 127.0, 2.0**-126, 3e38)
    rows = head * tl.cdiv(tokens, TOKENS) * TOKENS + t
    tl.store(scales + rows, scale)
    encoded = numbers.encode(numbers.divide(values, scale[:, None]), "int8")
    tl.store(codes + rows[:, None] * PADDED + c, encoded.to(tl.int8, bitcast=True))


@triton.jit(do_not_specialize=["heads", "tokens"])
def _fp8_channels(
    codes, scales, source, heads, tokens, batch_stride, head_stride, token_stride,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, TOKENS: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    head, t, tile = _load_tile(source, heads, tokens, batch_stride, head_stride, token_stride, WIDTH, PADDED, TOKENS)
    c = tl.arange(0, PADDED)[None, :]
    scale = tl.load(scales + head * WIDTH + c, c < WIDTH, 1)
    # A masked key had no say in the scale, and its quotient could overflow into NaN.
    values = numbers.divide(numbers.clamp(tile.to(tl.float32), 512 * scale), scale)
    length = tl.cdiv(tokens, TOKENS) * TOKENS
    tl.store(codes + (head * PADDED + c) * length + t[:, None], numbers.encode(values, "e4m3", CARD))


def int8_tokens(source: Tensor, mean: Tensor | None) -> tuple[Tensor, Tensor]:
    """Codes [batch, heads, padded tokens, padded width], and a scale for each token."""
    codes = source.new_empty(*source.shape[:2], *_padded_shape(source), dtype=torch.int8)
    scales = source.new_empty(codes.shape[:3], dtype=torch.float32)
    group = attention.rotation_group(source.shape[3])
    _launch(_int8_tokens, source, codes, scales, source, mean, GROUP=group)
    return codes, scales


def fp8_channels(source: Tensor, scales: Tensor) -> Tensor:
    """Codes [batch, heads, padded width, padded tokens]: FP8 tensor cores want the summed axis last."""
    codes = source.new_empty(*source.shape[:2], *_padded_shape(source)[::-1], dtype=torch.uint8)
    _launch(_fp8_channels, source, codes, scales, source)
    return codes.view(torch.float8_e4m3fn)


def _padded_shape(source: Tensor) -> tuple[int, int]:
    return triton.cdiv(source.shape[2], TOKENS) * TOKENS, attention.padded_width(source.shape[3])


def _launch(kernel, source: Tensor, codes: Tensor, *others, **constants) -> None:
    (batch, heads, tokens, width), card = source.shape, card_of(source.device).capability
    grid, padded = (batch * heads * triton.cdiv(tokens, TOKENS),), attention.padded_width(width)
    sizes = {"WIDTH": width, "PADDED": padded, "TOKENS": TOKENS, "CARD": card, "num_warps": 4 if padded < 128 else 8}
    launch(kernel, grid, codes, *others, heads, tokens, *source.stride()[:3], **sizes, **constants)


class AttentionTiling(NamedTuple):
    """The step over the keys is not tuned: it fixes the order of the sums, so every tiling gives the same bits."""

    queries: int
    warps: int
    stages: int


def tilings_for(width: int) -> tuple[AttentionTiling, ...]:
    """Each keeps its sums in registers, and fits the 99 kB of shared memory of a consumer card."""
    if width > 128:
        return (AttentionTiling(32, 4, 2),)
    return AttentionTiling(128, 8, 3), AttentionTiling(64, 4, 3)


@triton.jit
def _add_keys(
    sums, total, highest, start, query, query_scale, m, keys, key_codes, key_scales, values, value_stride,
    key_bias, mask, CAUSAL, VALUE_WIDTH, STEP, CARD, AT_EDGE: tl.constexpr,
):  # fmt: skip
    n = start + tl.arange(0, STEP)
    c, v = tl.arange(0, query.shape[1]), tl.arange(0, sums.shape[1])
    key = tl.load(key_codes + n[None, :] * query.shape[1] + c[:, None])
    logits = tl.dot(query, key, out_dtype=tl.int32).to(tl.float32) * tl.load(key_scales + n)[None, :] * query_scale
    inside = n < keys if AT_EDGE else tl.full((STEP,), True, tl.int1)
    if key_bias is not None:
        logits += tl.load(key_bias + n)[None, :]
    if mask is not None:
        given = tl.load(mask + n[None, :])
        if given.dtype == tl.uint8:
            logits = tl.where(given != 0, logits, float("-inf"))
        else:
            given = given.to(tl.float32)
            logits += tl.where(given == float("-inf"), given, tl.maximum(given, LOWEST_BIAS) * LOG2_E)
    if AT_EDGE:
        logits = tl.where(inside[None, :], logits, float("-inf"))
    if AT_EDGE and CAUSAL:
        logits = tl.where(n[None, :] <= m[:, None], logits, float("-inf"))

    before, highest = highest, tl.maximum(highest, tl.max(logits, 1))
    if values.dtype.element_ty == tl.float8e4nv:
        highest = tl.ceil(highest)
        exact = tl.exp2(logits - highest[:, None] + FP8_GAIN)
        weights = numbers.round_to_grid(exact, "e4m3", CARD)
        rounded = numbers.encode(exact, "e4m3", CARD).to(tl.float8e4nv, bitcast=True)
        value = tl.load(values + v[None, :] * value_stride + n[:, None])
    else:
        weights = tl.exp2(logits - highest[:, None])
        rounded = weights.to(values.dtype.element_ty)
        places = n.to(tl.int64)[:, None] * value_stride + v[None, :]
        value = tl.load(values + places, inside[:, None] & (v[None, :] < VALUE_WIDTH), 0)
    shrink = tl.exp2(before - highest)
    if values.dtype.element_ty == tl.float8e4nv:
        # An FP8 tensor core's sums keep about 14 bits, so each step's is moved to FP32.
        sums = tl.fma(sums, shrink[:, None], numbers.dot(rounded, value))
    else:
        sums = tl.dot(rounded, value, sums * shrink[:, None])
    return sums, total * shrink + tl.sum(weights, 1), highest


@triton.jit(do_not_specialize=["heads", "repeats", "queries", "keys"])
def _attention(
    out, query_codes, query_scales, key_codes, key_scales, values, value_scales, key_bias, mask, scale,
    heads, repeats, queries, keys, value_batch_stride, value_head_stride, value_stride,
    mask_batch_stride, mask_head_stride, mask_row_stride,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, PADDED_VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, STEP: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, QUERIES)
    any_head, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * QUERIES
    sample, head, key_head = any_head // heads, any_head % heads, any_head // repeats
    m, v = first + tl.arange(0, QUERIES), tl.arange(0, PADDED_VALUE_WIDTH)
    # Rows past the edge repeat the last one, and are dropped at the store.
    row = tl.minimum(m, queries - 1).to(tl.int64)
    stored = any_head * tl.cdiv(queries, STEP) * STEP + row
    query = tl.load(query_codes + stored[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    query_scale = (tl.load(query_scales + stored) * scale)[:, None]
    first_key = key_head * tl.cdiv(keys, STEP) * STEP
    key_codes += first_key * WIDTH
    key_scales += first_key
    values += sample * value_batch_stride + head // repeats * value_head_stride
    if key_bias is not None:
        key_bias += sample * mask_batch_stride + head * mask_head_stride
    if mask is not None:
        mask += sample * mask_batch_stride + head * mask_head_stride + row[:, None] * mask_row_stride

    sums = tl.zeros((QUERIES, PADDED_VALUE_WIDTH), tl.float32)
    total, highest = tl.zeros((QUERIES,), tl.float32), tl.full((QUERIES,), 2 * LOWEST_BIAS, tl.float32)
    # Only the last steps can pass the end of the keys or the diagonal.
    end = tl.minimum(keys, first + QUERIES) if CAUSAL else keys
    edge = (tl.minimum(keys, first) if CAUSAL else keys) // STEP * STEP
    for at_edge in tl.static_range(2):
        for start in range(edge if at_edge else 0, end if at_edge else edge, STEP):
            sums, total, highest = _add_keys(
                sums, total, highest, start, query, query_scale, m, keys, key_codes, key_scales, values, value_stride,
                key_bias, mask, CAUSAL, VALUE_WIDTH, STEP, CARD, at_edge,
            )  # fmt: skip

    result = sums / tl.where(total == 0, 1.0, total)[:, None]  # A fully masked row gives zeros.
    if value_scales is not None:
        result *= tl.load(value_scales + key_head * VALUE_WIDTH + v, v < VALUE_WIDTH, 0)[None, :]
    places = ((sample * queries + m) * heads + head)[:, None] * VALUE_WIDTH + v[None, :]
    inside = (m[:, None] < queries) & (v[None, :] < VALUE_WIDTH)
    tl.store(out + places, numbers.narrow(result, out.dtype.element_ty), inside)


def triton_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    mode: str,
    tiling: AttentionTiling,
) -> Tensor:
    """As `reference_attention`, for FP16 and BF16."""
    query, key, value = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value))
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    operands = *int8_tokens(query, None), *int8_tokens(key, attention.key_mean(key, mask).contiguous())
    value_scales = None
    if mode == "fp8":
        value_scales = attention.value_scales(value, mask).contiguous()
        value = fp8_channels(value, value_scales)
    key_bias, mask_strides, stages = None, (0, 0, 0), tiling.stages
    if mask is not None and mask.shape[2] == 1:
        key_bias, mask = _in_whole_steps(attention.mask_bias(mask), keys), None
        mask_strides = key_bias.expand(batch, heads, queries, -1).stride()[:3]
    elif mask is not None:
        mask = _in_whole_steps(mask.view(torch.uint8) if mask.dtype == torch.bool else mask, keys)
        mask_strides = mask.expand(batch, heads, queries, -1).stride()[:3]
        # Each stage holds a tile of the mask in shared memory.
        stages = min(stages, 2) if mask.element_size() > 2 else stages
    out = query.new_empty(batch, queries, heads, value_width)
    launch(
        _attention, (batch * heads * triton.cdiv(queries, tiling.queries),),
        out, *operands, value, value_scales, key_bias, mask, attention.logit_scale(scale, width),
        heads, heads // key_heads, queries, keys, *value.stride()[:3], *mask_strides,
        CAUSAL=is_causal, WIDTH=attention.padded_width(width), VALUE_WIDTH=value_width,
        PADDED_VALUE_WIDTH=attention.padded_width(value_width), QUERIES=tiling.queries, STEP=TOKENS,
        CARD=card_of(query.device).capability, num_warps=tiling.warps, num_stages=stages,
        # Fused into the subtraction, a huge logit would no longer equal its own maximum, and its weight overflow.
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def _in_whole_steps(mask: Tensor, keys: int) -> Tensor:
    """Rows that start aligned and need no bounds. Otherwise each value would take a load of its own."""
    # An axis that was only expanded must not be copied out.
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])].expand(-1, -1, -1, keys)
    if keys % TOKENS:
        mask = F.pad(mask, (0, -keys % TOKENS))
    return mask.contiguous()
