"""The formats of quant_methods, inside a kernel, with the same bits.

CARD is the compute capability, such as 90. Below 89 there are no FP8 instructions.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def clamp(values, largest):
    """To ±largest. NaN stays NaN."""
    return tl.minimum(tl.maximum(values, largest * -1.0, tl.PropagateNan.ALL), largest, tl.PropagateNan.ALL)


@triton.jit
def divide(values, scale):
    """The correctly rounded quotient in three instructions, where `div_rn` takes ten. `scale` must be normal.

    It is Markstein's step: multiply by the reciprocal, then correct by the remainder, which an FMA gives exactly.
    """
    reciprocal = tl.math.div_rn(1.0, scale)
    guess = values * reciprocal
    return tl.fma(tl.fma(guess, scale, values * -1.0), reciprocal * -1.0, guess)


@triton.jit
def to_fp8(values):
    """From FP32, on sm89 and later. It rounds to nearest even, and saturates."""
    if cuda_capability_geq(9):
        rounded = values.to(tl.float8e4nv)
    else:  # Triton's own cast would go through FP16, and so round twice.
        instruction: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        codes = tl.inline_asm_elementwise(instruction, "=h,r,r", [values], tl.uint8, is_pure=True, pack=2)
        rounded = codes.to(tl.float8e4nv, bitcast=True)
    return rounded


@triton.jit
def dot(left, right, sums=None):
    """sums + left × right, for INT8 or FP8 codes. The depth must be a multiple of 32."""
    if left.dtype == tl.int8:
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    elif cuda_capability_geq(12):
        # sm120 multiplies FP8 at half its rate, unless the instruction is block-scaled. 127 is a scale of 1.
        left_scales = tl.full((left.shape[0], left.shape[1] // 32), 127, tl.uint8)
        right_scales = tl.full((right.shape[1], right.shape[0] // 32), 127, tl.uint8)
        sums = tl.dot_scaled(left, left_scales, "e4m3", right, right_scales, "e4m3", sums)
    elif sums is None:
        sums = tl.dot(left, right)
    else:  # Hopper's FP8 sums keep about 14 bits, so each call's is moved to FP32.
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=left.shape[1])
    return sums


@triton.jit
def round_to_grid(values, ELEMENT: tl.constexpr, CARD: tl.constexpr = 0):
    if ELEMENT == "e4m3" and CARD >= 89:
        rounded = to_fp8(values).to(tl.float32)
    else:
        values = clamp(values, 127.0 if ELEMENT == "int8" else 448.0 if ELEMENT == "e4m3" else 6.0)
        binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        if ELEMENT == "int8":
            offset = 1.5 * 2.0**23
        elif ELEMENT == "e4m3":
            offset = tl.maximum(binade, 2.0**-6) * (1.5 * 2.0**20)
        else:
            offset = tl.maximum(binade, 1.0) * (1.5 * 2.0**22)
        rounded = (values + offset) - offset
    return rounded


@triton.jit
def encode(values, ELEMENT: tl.constexpr, CARD: tl.constexpr = 0):
    """One code in each byte; the caller packs FP4's."""
    if ELEMENT == "int8":  # Beside so large a number, the rounded value is the mantissa's last byte.
        codes = (clamp(values, 127.0) + 1.5 * 2.0**23).to(tl.int32, bitcast=True)
    elif ELEMENT == "e4m3" and CARD >= 89:
        codes = to_fp8(values).to(tl.uint8, bitcast=True)
    else:
        # The same sum counts the steps from the start of the value's binade, and the binades below it add theirs.
        BITS: tl.constexpr = 3 if ELEMENT == "e4m3" else 1
        magnitude = tl.minimum(tl.abs(values), 448.0 if ELEMENT == "e4m3" else 6.0)
        binade = tl.maximum(magnitude, 2.0**-6 if ELEMENT == "e4m3" else 1.0).to(tl.int32, bitcast=True) & 0x7F800000
        steps = (magnitude + binade.to(tl.float32, bitcast=True) * 2.0 ** (23 - BITS)).to(tl.int32, bitcast=True)
        codes = steps + (binade >> (23 - BITS)) - ((121 if ELEMENT == "e4m3" else 127) << BITS)
        sign = values.to(tl.int32, bitcast=True) >> 31
        codes = tl.where(values == values, codes | sign & 0x80, 0x7F) if ELEMENT == "e4m3" else codes & 7 | sign & 8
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
def magnitude_bits(values):
    """Magnitudes order as these do, with NaN on top, whereas a float maximum drops NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def fp32_scale(amax, LARGEST: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr):
    return tl.minimum(tl.maximum(tl.math.div_rn(amax, LARGEST), SMALLEST), CEILING) + amax * 0.0


@triton.jit
def encode_scale(amax_bits, ELEMENT: tl.constexpr, SCALE: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr):
    """From the bits of a block's largest magnitude. A NaN or Inf there poisons the scale."""
    if SCALE == "fp32":
        largest: tl.constexpr = 127.0 if ELEMENT == "int8" else 448.0 if ELEMENT == "e4m3" else 6.0
        stored = fp32_scale(amax_bits.to(tl.float32, bitcast=True), largest, SMALLEST, CEILING)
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
