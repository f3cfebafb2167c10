"""Quantize activations in one pass over memory. The twins are `Scheme.quantize` and `Scheme.fake_quantize`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.gpu import numbers
from dqc.kernels.gpu.launch import launch
from dqc.kernels.operator import operator
from dqc.quant_methods import WHOLE, Quantized, Scheme
from dqc.quant_methods.rotation import group_for
from dqc.quant_methods.scales import fp32_scale_range
from dqc.quant_methods.scheme import ELEMENTS, SCALES

# A program holds a whole block in registers.
WIDEST_BLOCK, WIDEST_ROTATED = 32768, 16384
VALUES_PER_PROGRAM = 1024


@triton.jit
def _quantize(
    x, out, scales, columns, row_stride,
    ELEMENT: tl.constexpr, SCALE: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """With `scales`, `out` gets codes; without, the rounded values."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + row * row_stride + column, column < columns, 0).to(tl.float32)  # [BLOCKS, WIDTH]
    for stage in tl.static_range(4):
        if 4**stage < GROUP:
            values = numbers.rotate_stage(values, 4**stage)
    # Magnitudes order as their bits do, with NaN on top, whereas a float maximum drops NaN.
    amax_bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
    stored = numbers.encode_scale(amax_bits, ELEMENT, SCALE, SMALLEST, CEILING)
    scale = numbers.decode_scale(stored)[:, None]
    if SCALE == "fp32":
        normalized = tl.math.div_rn(values, tl.broadcast_to(scale, values.shape))
    else:  # A power of two's reciprocal is exact.
        normalized = values * ((254 - stored.to(tl.int32)) << 23).to(tl.float32, bitcast=True)[:, None]
    if scales is None:
        rounded = numbers.round_to_grid(normalized, ELEMENT) * scale
        tl.store(out + row * columns + column, numbers.narrow(rounded, out.dtype.element_ty), column < columns)
    else:
        across = tl.cdiv(columns, WIDTH)
        tl.store(scales + row * across + block, stored, block < across)
        codes = numbers.encode(normalized, ELEMENT)
        if ELEMENT == "e2m1":
            even, odd = tl.split(tl.reshape(codes, (BLOCKS, WIDTH // 2, 2)))
            byte = block[:, None] * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            tl.store(out + row * tl.cdiv(columns, 2) + byte, even | odd << 4, byte < tl.cdiv(columns, 2))
        else:
            tl.store(out + row * columns + column, codes, column < columns)


def covers(scheme: Scheme, columns: int) -> bool:
    if scheme.element not in ("int8", "e4m3", "e2m1") or scheme.scale not in ("fp32", "e8m0_up", "e8m0_floor"):
        return False
    if scheme.block_rows != 1 or scheme.outer_block is not None or SCALES[scheme.scale].neighbours:
        return False
    width, widest = scheme.block_columns, WIDEST_ROTATED if scheme.rotation else WIDEST_BLOCK
    return columns <= widest if width == WHOLE else width & (width - 1) == 0


def quantize(x: Tensor, scheme: Scheme) -> Quantized:
    codes, scales = triton_quantize(x, scheme.element, scheme.scale, scheme.block_columns, scheme.rotation)
    return Quantized(scheme, codes, scales, x.shape[1])


def fake_quantize(x: Tensor, scheme: Scheme) -> Tensor:
    """In `x`'s dtype."""
    return triton_fake_quantize(x, scheme.element, scheme.scale, scheme.block_columns, scheme.rotation)


def _empty(x: Tensor, element: str, scale: str, block_columns: int, rotation: int) -> tuple[Tensor, Tensor]:
    blank = Scheme(element, scale, 1, block_columns).empty(x.shape[0], x.shape[1], x.device)
    return blank.codes, blank.scales


@operator(_empty)
def triton_quantize(x: Tensor, element: str, scale: str, block_columns: int, rotation: int) -> tuple[Tensor, Tensor]:
    codes, scales = _empty(x, element, scale, block_columns, rotation)
    _run(x, codes.view(torch.uint8), scales, element, scale, block_columns, rotation)
    return codes, scales


@operator(lambda x, *scheme: x.new_empty(x.shape))
def triton_fake_quantize(x: Tensor, element: str, scale: str, block_columns: int, rotation: int) -> Tensor:
    values = x.new_empty(x.shape)
    _run(x, values, None, element, scale, block_columns, rotation)
    return values


def _run(
    x: Tensor, out: Tensor, scales: Tensor | None, element: str, scale: str, block_columns: int, rotation: int
) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    rows, columns = x.shape
    width = block_columns or triton.next_power_of_2(columns)
    blocks = max(VALUES_PER_PROGRAM // width, 1) if block_columns else 1
    grid, limits = (rows, triton.cdiv(columns, blocks * width)), fp32_scale_range(ELEMENTS[element].largest)
    constants = element, scale, *limits, blocks, width, group_for(rotation, columns)
    launch(_quantize, grid, x, out, scales, columns, x.stride(0), *constants, num_warps=min(max(width // 1024, 4), 16))
