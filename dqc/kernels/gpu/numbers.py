"""The formats of quant_methods, inside a kernel. They use integer bits, so that cards without FP8 run them too."""

import triton
import triton.language as tl


@triton.jit
def round_to_grid(values, ELEMENT: tl.constexpr):
    if ELEMENT == "int8":
        values = tl.minimum(tl.maximum(values, -127.0), 127.0)
        offset = 1.5 * 2.0**23
    else:
        largest: tl.constexpr = 448.0 if ELEMENT == "e4m3" else 6.0
        values = tl.minimum(tl.maximum(values, -largest), largest)
        binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        if ELEMENT == "e4m3":
            offset = tl.maximum(binade, 2.0**-6) * (1.5 * 2.0**20)
        else:
            offset = tl.maximum(binade, 1.0) * (1.5 * 2.0**22)
    return (values + offset) - offset


@triton.jit
def encode(values, ELEMENT: tl.constexpr):
    """One code in each byte; the caller packs FP4's."""
    if ELEMENT == "int8":
        codes = round_to_grid(values, ELEMENT).to(tl.int32) & 0xFF
    else:
        sign = (values.to(tl.int32, bitcast=True) >> 31) & 1
        gain: tl.constexpr = 2.0**8 if ELEMENT == "e4m3" else 2.0**14
        half = (round_to_grid(tl.abs(values), ELEMENT) * (1 / gain)).to(tl.float16).to(tl.int16, bitcast=True)
        codes = (half >> 7 | sign << 7) if ELEMENT == "e4m3" else (half >> 9 | sign << 3)
    return codes.to(tl.uint8)


@triton.jit
def decode(codes, ELEMENT: tl.constexpr):
    """Bytes to FP32. FP4's last axis doubles."""
    if ELEMENT == "int8":
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif ELEMENT == "e4m3":
        bits = codes.to(tl.uint16)
        values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
    else:
        bits = tl.interleave(codes & 0xF, codes >> 4).to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    return values


@triton.jit
def encode_scale(amax_bits, ELEMENT: tl.constexpr, SCALE: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr):
    """From the bits of a block's largest magnitude. A NaN or Inf there poisons the scale."""
    if SCALE == "fp32":
        amax = amax_bits.to(tl.float32, bitcast=True)
        largest = tl.full(amax.shape, 127.0 if ELEMENT == "int8" else 448.0, tl.float32)
        stored = tl.minimum(tl.maximum(tl.math.div_rn(amax, largest), SMALLEST), CEILING) + amax * 0.0
    else:
        emax: tl.constexpr = 8 if ELEMENT == "e4m3" else 2
        carry: tl.constexpr = 0 if SCALE == "e8m0_floor" else 0x1FFFFF if ELEMENT == "e4m3" else 0x3FFFFF
        exponent = tl.minimum(tl.maximum((amax_bits + carry) >> 23, emax), 254) - emax
        stored = tl.where(amax_bits < 0x7F800000, exponent, 255).to(tl.uint8)
    return stored


@triton.jit
def decode_scale(stored):
    if stored.dtype == tl.uint8:
        special = ((stored == 0) | (stored == 255)).to(tl.int32)
        scale = (stored.to(tl.int32) << 23 | special << 22).to(tl.float32, bitcast=True)
    else:
        scale = stored
    return scale


@triton.jit
def rotate_stage(values, STRIDE: tl.constexpr):
    """One pass of `rotation.rotate`. Sums over axes of two keep its order, and need no change of layout."""
    fours = tl.reshape(values, (values.numel // (4 * STRIDE), 2, 2, STRIDE))
    half = tl.sum(tl.sum(fours, 2, keep_dims=True), 1, keep_dims=True) * 0.5
    bits = fours.to(tl.int32, bitcast=True)
    bits ^= tl.xor_sum(bits, 1, keep_dims=True)  # Each swaps places with its partner.
    bits ^= tl.xor_sum(bits, 2, keep_dims=True)
    return tl.reshape(half - bits.to(tl.float32, bitcast=True), values.shape)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """As `narrow_to`: a finite value saturates in FP16, and NaN and Inf stay as they are."""
    if dtype == tl.float16:
        saturated = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
        values = tl.where(tl.abs(values) < float("inf"), saturated, values)
    return values.to(dtype)


@triton.jit
def store_result(out, sums, bias, m, n, rows, channels):
    if bias is not None:
        sums += tl.load(bias + n, n < channels, 0).to(tl.float32)[None, :]
    inside = (m[:, None] < rows) & (n[None, :] < channels)
    tl.store(out + m[:, None] * channels + n[None, :], narrow(sums, out.dtype.element_ty), inside)
