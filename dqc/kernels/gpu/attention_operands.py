"""Quantize attention's operands, each in one pass. The twin is in `kernels.attention`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels import attention
from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.launch import card_of, launch

# Both kernels fill whole tiles, so that the attention kernel loads them with no bounds.
TOKENS = 64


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
