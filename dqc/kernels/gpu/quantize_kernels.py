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
def _store_run(out, values, index, length):
    """`values` is run number `index` of this program's row, in a contiguous matrix whose rows have this length."""
    column = index * values.numel + tl.arange(0, values.numel)
    tl.store(out + tl.program_id(0).to(tl.int64) * length + column, tl.ravel(values), column < length)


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
        relative = tl.minimum(numbers.divide(bounded, outer, CARD), TOP) + maxima * 0.0
        bits = numbers.magnitude_bits(relative)
    if SCALE == "e4m3":
        scale = tl.maximum(numbers.divide(relative, TOP / 448.0, CARD), 2.0**-9, tl.PropagateNan.ALL)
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
        _store_run(out, numbers.narrow(pieces[piece], out.dtype.element_ty), tl.program_id(1) * PIECES + piece, columns)


@triton.jit
def _quantize(
    x, out, outer_scales, block_scales, given, row_stride, columns, code_bytes, blocks_across,
    PIECES: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, ELEMENT: tl.constexpr,
    SCALE: tl.constexpr, OUTER: tl.constexpr, TOP: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr,
    CARD: tl.constexpr,
):  # fmt: skip
    """`out` gets codes if it has one-byte elements, else the rounded values. At BLOCK = 0 there are no block scales.

    TOP is what the outer scale brings the largest magnitude to, and an FP32 scale stays within the next two.
    """
    pieces = _load_span(x, columns, row_stride, PIECES, WIDTH, GROUP)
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

    for piece in tl.static_range(PIECES):
        index, values, scale = tl.program_id(1) * PIECES + piece, pieces[piece], outer
        if BLOCK > 0:
            values = tl.reshape(values, (WIDTH // BLOCK, BLOCK))
            stored, scale = _block_scale(values, outer, GROUP, ELEMENT, SCALE, OUTER, TOP, SMALLEST, CEILING, CARD)
            if block_scales is not None:
                pointer = block_scales.to(tl.pointer_type(stored.dtype))
                _store_run(pointer, stored, index, blocks_across)
        if OUTER == "static":  # The quotient must not overflow, and Inf becomes NaN.
            values = numbers.clamp(values, 1024.0 * scale) + values * 0.0
        if BLOCK == 0 or SCALE == "fp32":
            normalized = numbers.divide(values, scale, CARD)
        elif OUTER == "none":  # A power of two's reciprocal is exact.
            normalized = values * ((254 - stored.to(tl.int32)) << 23).to(tl.float32, bitcast=True)[:, None]
        else:  # The product of two scales can be subnormal, or zero.
            lift = tl.where(scale < 2.0**-64, 2.0**64, 1.0)
            normalized = numbers.divide(values * lift, tl.where(scale == 0, 1.0, scale) * lift, CARD)

        if out.dtype.element_ty.primitive_bitwidth > 8:
            rounded = numbers.round_to_grid(normalized, ELEMENT, CARD) * scale
            _store_run(out, numbers.narrow(rounded, out.dtype.element_ty), index, columns)
        elif ELEMENT == "e2m1":
            even, odd = tl.split(tl.reshape(numbers.encode(normalized, ELEMENT), (WIDTH // 2, 2)))
            _store_run(out, even | odd << 4, index, code_bytes)
        else:
            _store_run(out.to(tl.pointer_type(tl.uint8)), numbers.encode(normalized, ELEMENT, CARD), index, columns)
