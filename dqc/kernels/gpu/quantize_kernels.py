"""The kernels behind quantize.py. A program holds a span of one row in registers, so that it is read only once.

The span is a tuple of PIECES equal pieces, since a Triton tensor's length is a power of two and 3072 is not.
A value has up to two scales: its block's, and an FP32 one above that, whose source is OUTER:

    "none"      MX formats, and FP8 in blocks
    "span"      the span's own largest magnitude: a scale for each row, NVFP4, dual-scale MXFP4
    "measured"  the whole tensor's, which `measure` has left in `given`
    "static"    `given` is the scale itself, and larger values saturate
"""

import triton
import triton.language as tl

from dqc.kernels.gpu import hadamard, numbers


@triton.jit
def _load_span(x, columns, row_stride, PIECES: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    row, pieces = tl.program_id(0).to(tl.int64), ()
    for piece in tl.static_range(PIECES):
        column = (tl.program_id(1) * PIECES + piece) * WIDTH + tl.arange(0, WIDTH)
        values = tl.load(x + row * row_stride + column, column < columns, 0).to(tl.float32)
        pieces += (hadamard.rotate(values, GROUP),)
    return pieces


@triton.jit
def amax_bits(pieces):
    largest = tl.abs(pieces[0])
    for piece in tl.static_range(1, len(pieces)):
        largest = tl.maximum(largest, tl.abs(pieces[piece]), tl.PropagateNan.ALL)
    return tl.max(numbers.magnitude_bits(largest))


@triton.jit
def _block_amax_bits(blocks, GROUP: tl.constexpr):
    """Of [blocks, width]. A rotation leaves neighbours in different threads; splitting puts 16 in one again."""
    if GROUP > 16 and blocks.shape[1] >= 16:
        largest = tl.abs(tl.ravel(tl.reshape(blocks, (blocks.numel // 16, 16)).T))
        for _ in tl.static_range(4):
            first, second = hadamard.halves(largest)
            largest = tl.maximum(first, second, tl.PropagateNan.ALL)
        blocks = tl.reshape(largest, (blocks.shape[0], blocks.shape[1] // 16))
    return tl.max(numbers.magnitude_bits(blocks), axis=1)


@triton.jit
def _inside(values, start, length, COUNT: tl.constexpr):
    """The first COUNT values from column `start`, or with no count, those within a row of this length."""
    offset = tl.arange(0, values.numel)
    return start + offset < length if COUNT is None else offset < COUNT


@triton.jit
def store_run(out, values, start, length, COUNT: tl.constexpr = None):
    """In this program's row of a contiguous matrix whose rows have this length."""
    place = tl.program_id(0).to(tl.int64) * length + start + tl.arange(0, values.numel)
    tl.store(out + place, tl.ravel(values), _inside(values, start, length, COUNT))


@triton.jit
def _store_swizzled(out, values, start, length, COUNT: tl.constexpr):
    """The same, for block scales in the tiles of swizzle.py."""
    row, block = tl.program_id(0), start + tl.arange(0, values.numel)
    first = (row // 128).to(tl.int64) * ((length + 3) // 4 * 512) + (row % 32 * 16 + row % 128 // 32 * 4)
    tl.store(out + first + ((block >> 2 << 9) + (block & 3)), values, _inside(values, start, length, COUNT))


@triton.jit
def _block_scale(
    blocks, outer, GROUP: tl.constexpr, ELEMENT: tl.constexpr, SCALE: tl.constexpr, OUTER: tl.constexpr,
    TOP: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    """For [blocks, width], as `Scheme._scales`: what is stored, and the whole multiplier as [blocks, 1]."""
    bits = _block_amax_bits(blocks, GROUP)
    if OUTER != "none":
        maxima = bits.to(tl.float32, bitcast=True)
        # Under a static scale, the quotient could overflow.
        bounded = tl.minimum(maxima, outer * (2 * TOP)) if OUTER == "static" else maxima
        relative = tl.minimum(numbers.divide(bounded, outer), TOP) + maxima * 0.0
        bits = numbers.magnitude_bits(relative)
    if SCALE == "e4m3":
        scale = tl.maximum(numbers.divide(relative, TOP / 448.0), 2.0**-9, tl.PropagateNan.ALL)
        stored, scale = numbers.encode(scale, "e4m3", CARD), numbers.round_to_grid(scale, "e4m3", CARD)
    else:
        stored = numbers.encode_scale(bits, ELEMENT, SCALE, SMALLEST, CEILING)
        scale = numbers.decode_scale(stored)
    return stored, (scale if OUTER == "none" else scale * outer)[:, None]


@triton.jit
def measure(x, largest, columns, row_stride, PIECES: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    tl.atomic_max(largest, amax_bits(_load_span(x, columns, row_stride, PIECES, WIDTH, GROUP)), sem="relaxed")


@triton.jit
def rotate(x, out, columns, row_stride, PIECES: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    pieces = _load_span(x, columns, row_stride, PIECES, WIDTH, GROUP)
    for piece in tl.static_range(PIECES):
        start = (tl.program_id(1) * PIECES + piece) * WIDTH
        store_run(out, numbers.narrow(pieces[piece], out.dtype.element_ty), start, columns)


@triton.jit
def outer_scale(
    pieces, outer_scales, given,
    ELEMENT: tl.constexpr, OUTER: tl.constexpr, TOP: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr,
):  # fmt: skip
    """It is stored too. TOP is what it brings the largest magnitude to, and it stays within the next two."""
    if OUTER == "none":
        outer = tl.full((), 1.0, tl.float32)
    elif OUTER == "static":
        outer = tl.load(given)
        if ELEMENT == "int8":  # It has no code for NaN, so the row's scale must carry it.
            outer += amax_bits(pieces).to(tl.float32, bitcast=True) * 0.0
    else:
        amax = (amax_bits(pieces) if OUTER == "span" else tl.load(given)).to(tl.float32, bitcast=True)
        outer = numbers.fp32_scale(amax, TOP, SMALLEST, CEILING)
    if outer_scales is not None:
        span = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        has_own: tl.constexpr = OUTER == "span" or (OUTER == "static" and ELEMENT == "int8")
        tl.store(outer_scales + span, outer, None if has_own else span == 0)
    return outer


@triton.jit
def quantize_piece(
    values, outer, out, block_scales, start, columns, code_bytes, blocks_across, COUNT: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, ELEMENT: tl.constexpr, SCALE: tl.constexpr, OUTER: tl.constexpr,
    TOP: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr, SWIZZLED: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    """`out` gets codes if it has one-byte elements, else the rounded values. At BLOCK = 0 there are no block scales.

    The piece begins at column `start`. It has COUNT columns, or with no count, as many as the row has left.
    """
    WIDTH: tl.constexpr = values.numel
    scale = outer
    if BLOCK > 0:
        values = tl.reshape(values, (WIDTH // BLOCK, BLOCK))
        stored, scale = _block_scale(values, outer, GROUP, ELEMENT, SCALE, OUTER, TOP, SMALLEST, CEILING, CARD)
        if block_scales is not None:
            pointer = block_scales.to(tl.pointer_type(stored.dtype))
            BLOCKS: tl.constexpr = None if COUNT is None else (COUNT + BLOCK - 1) // BLOCK
            if SWIZZLED:
                _store_swizzled(pointer, stored, start // BLOCK, blocks_across, BLOCKS)
            else:
                store_run(pointer, stored, start // BLOCK, blocks_across, BLOCKS)
    if OUTER == "static":  # The quotient must not overflow, and Inf becomes NaN.
        values = numbers.clamp(values, 1024.0 * scale) + values * 0.0
    if BLOCK == 0 or SCALE == "fp32":
        normalized = numbers.divide(values, scale)
    elif OUTER == "none":  # A power of two's reciprocal is exact.
        normalized = values * ((254 - stored.to(tl.int32)) << 23).to(tl.float32, bitcast=True)[:, None]
    else:  # The product of two scales can be subnormal, or zero.
        lift = tl.where(scale < 2.0**-64, 2.0**64, 1.0)
        normalized = numbers.divide(values * lift, tl.where(scale == 0, 1.0, scale) * lift)

    if out.dtype.element_ty.primitive_bitwidth > 8:
        rounded = numbers.round_to_grid(normalized, ELEMENT, CARD) * scale
        store_run(out, numbers.narrow(rounded, out.dtype.element_ty), start, columns, COUNT)
    elif ELEMENT == "e2m1":
        even, odd = tl.split(tl.reshape(numbers.encode(normalized, ELEMENT), (WIDTH // 2, 2)))
        store_run(out, even | odd << 4, start // 2, code_bytes, None if COUNT is None else (COUNT + 1) // 2)
    else:
        store_run(out.to(tl.pointer_type(tl.uint8)), numbers.encode(normalized, ELEMENT, CARD), start, columns, COUNT)


@triton.jit
def _quantize(
    x, out, outer_scales, block_scales, given, row_stride, columns, code_bytes, blocks_across,
    PIECES: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, ELEMENT: tl.constexpr,
    SCALE: tl.constexpr, OUTER: tl.constexpr, TOP: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr,
    SWIZZLED: tl.constexpr, CARD: tl.constexpr,
):  # fmt: skip
    pieces = _load_span(x, columns, row_stride, PIECES, WIDTH, GROUP)
    outer = outer_scale(pieces, outer_scales, given, ELEMENT, OUTER, TOP, SMALLEST, CEILING)
    for piece in tl.static_range(PIECES):
        start = (tl.program_id(1) * PIECES + piece) * WIDTH
        quantize_piece(
            pieces[piece], outer, out, block_scales, start, columns, code_bytes, blocks_across, None,
            GROUP, BLOCK, ELEMENT, SCALE, OUTER, TOP, SMALLEST, CEILING, SWIZZLED, CARD,
        )  # fmt: skip
