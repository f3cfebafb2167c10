"""A W8A8 convolution in two kernels: one normalizes, rotates and quantizes the pixels, and one convolves their codes.

The twin is `reference_convolution`. Each tap gathers its pixels straight from the picture, so nothing is unfolded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dqc.kernels.convolution import Operands, channel_moments, empty_result, gains_and_shifts
from dqc.kernels.gpu import hadamard, launch, numbers
from dqc.kernels.gpu.quantize import VALUES_PER_THREAD
from dqc.kernels.gpu.tiling import Tiling
from dqc.quant_methods.int8 import LARGEST
from dqc.quant_methods.scales import fp32_scale_range

# A quantizing program takes as many pixels as have this many values.
TILE_VALUES = 2048
# A sum that starts at these bits reads, as a float, as 1.5 × 2^23 more than it is, while it stays below 2^22.
# That saves converting it, which a GeForce does at an eighth of the rate at which it adds.
FLOAT_BITS, FLOAT_OFFSET = tl.constexpr(0x4B400000), tl.constexpr(1.5 * 2**23)
SIZES = ["frames", "height", "width", "out_frames", "out_height", "out_width", "front", "top", "left"]


@triton.jit(do_not_specialize=["pixels"])
def _quantize_pixels(
    x, codes, scales, gains, shifts, pixels,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PIXELS: tl.constexpr, GROUP: tl.constexpr,
    TO_UNIT_LENGTH: tl.constexpr, SMALLEST: tl.constexpr, CEILING: tl.constexpr,
):  # fmt: skip
    sample, channel = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    row = sample.to(tl.int64) * pixels + pixel
    place, inside = row[:, None] * CHANNELS + channel, (pixel < pixels)[:, None] & (channel < CHANNELS)
    values = tl.load(x + place, inside, 0).to(tl.float32)  # [PIXELS, WIDTH]
    if gains is not None:
        if TO_UNIT_LENGTH:
            values *= tl.math.rsqrt(tl.maximum(tl.sum(values * values, 1), 1e-24))[:, None]
        gain = tl.load(gains + sample * CHANNELS + channel, channel < CHANNELS, 0)
        values = values * gain + tl.load(shifts + sample * CHANNELS + channel, channel < CHANNELS, 0)
        values *= tl.sigmoid(values)
    values = hadamard.rotate(values, GROUP)
    amax = tl.max(numbers.magnitude_bits(values), 1).to(tl.float32, bitcast=True)
    scale = numbers.fp32_scale(amax, 127.0, SMALLEST, CEILING)
    tl.store(scales + row, scale, pixel < pixels)
    rounded = numbers.encode(numbers.divide(values, scale[:, None]), "int8")
    tl.store(codes + place, rounded.to(tl.int8, bitcast=True), inside)


@triton.jit(do_not_specialize=SIZES)
def _convolve(
    out, codes, pixel_scales, weight, channel_scales, bias, residual,
    frames, height, width, out_frames, out_height, out_width, front, top, left,
    IN: tl.constexpr, OUT: tl.constexpr, TAPS: tl.constexpr, STRIDE: tl.constexpr, DILATION: tl.constexpr,
    ZOOM: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program makes ROWS pixels × CHANNELS of one frame, in one phase. Neighbours read the same pixels."""
    ACROSS: tl.constexpr = (OUT + CHANNELS - 1) // CHANNELS
    STEPS: tl.constexpr = (IN + STEP - 1) // STEP
    # With one product in a loop, Triton carries its operands between steps byte by byte: 280 instructions on sm89.
    PART: tl.constexpr = STEP // 2 if STEP > 32 else STEP
    FRAME_TAPS: tl.constexpr = TAPS[1] * TAPS[2]
    DEPTH: tl.constexpr = TAPS[0] * FRAME_TAPS * IN
    tile, picture = tl.program_id(0), tl.program_id(1)
    n, phase = tile % ACROSS * CHANNELS + tl.arange(0, CHANNELS), tile // ACROSS % (ZOOM * ZOOM)
    m = tile // (ACROSS * ZOOM * ZOOM) * ROWS + tl.arange(0, ROWS)
    out_y, out_x, k = m // out_width, m % out_width, tl.arange(0, PART)
    first_z = picture % out_frames * STRIDE[0] - front
    first_y, first_x = out_y * STRIDE[1] - top + phase // ZOOM, out_x * STRIDE[2] - left + phase % ZOOM
    # Channels past the edge wrap around, and are dropped at the store.
    right = weight + ((n % OUT) * (ZOOM * ZOOM) + phase)[None, :] * DEPTH + k[:, None]  # [PART, CHANNELS]

    # A bit for each tap of a frame says whether it is within the picture, so that a step has little to work out.
    taps_inside = tl.zeros((ROWS,), tl.int32 if FRAME_TAPS < 32 else tl.int64)
    for bit in tl.static_range(FRAME_TAPS):
        y, x = first_y + bit // TAPS[2] * DILATION[1], first_x + bit % TAPS[2] * DILATION[2]
        taps_inside |= ((y >= 0) & (y < height) & (x >= 0) & (x < width)).to(taps_inside.dtype) << bit
    corner = ((picture // out_frames * frames + first_z).to(tl.int64) * height + first_y) * width + first_x
    left_codes, left_scales = codes + corner[:, None] * IN + k[None, :], pixel_scales + corner  # [ROWS, PART], [ROWS]

    # Frames of padding are skipped. They are two thirds of the work for a causal layer's first frame.
    first_tap = tl.cdiv(tl.maximum(-first_z, 0), DILATION[0])
    last_tap = tl.minimum(tl.cdiv(tl.maximum(frames - first_z, 0), DILATION[0]), TAPS[0])
    totals = tl.zeros((ROWS, CHANNELS), tl.float32)
    for step in range(first_tap * FRAME_TAPS * STEPS, last_tap * FRAME_TAPS * STEPS):
        tap, start = step // STEPS, step % STEPS * STEP
        rows_down = tap // FRAME_TAPS * DILATION[0] * height + tap // TAPS[2] % TAPS[1] * DILATION[1]
        shift = rows_down.to(tl.int64) * width + tap % TAPS[2] * DILATION[2]
        inside = (taps_inside >> tap % FRAME_TAPS & 1) != 0
        sums = tl.full((ROWS, CHANNELS), FLOAT_BITS, tl.int32)
        for part in tl.static_range(STEP // PART):
            first = start + part * PART
            if IN % STEP == 0:
                a = tl.load(left_codes + (shift * IN + first), inside[:, None], 0)
                b = tl.load(right + (tap * IN + first))
            else:
                a = tl.load(left_codes + (shift * IN + first), inside[:, None] & (k[None, :] < IN - first), 0)
                b = tl.load(right + (tap * IN + first), k[:, None] < IN - first, 0)
            sums = numbers.dot(a, b, sums)
        scale = tl.load(left_scales + shift, inside, 0)
        totals += (sums.to(tl.float32, bitcast=True) - FLOAT_OFFSET) * scale[:, None]

    totals *= tl.load(channel_scales + n % OUT)[None, :]
    if bias is not None:
        totals += tl.load(bias + n % OUT).to(tl.float32)[None, :]
    row = (picture.to(tl.int64) * out_height + out_y) * ZOOM + phase // ZOOM
    place = ((row * out_width + out_x) * ZOOM + phase % ZOOM)[:, None] * OUT + n[None, :]
    is_stored = (out_y < out_height)[:, None] & (n < OUT)[None, :]
    if residual is not None:
        totals += tl.load(residual + place, is_stored, 0).to(tl.float32)
    tl.store(out + place, numbers.narrow(totals, out.dtype.element_ty), is_stored)


def quantize_pixels(operands: Operands) -> tuple[Tensor, Tensor]:
    """The codes, shaped as the input, and a scale for each pixel."""
    x, norm = operands.x.contiguous(), operands.norm
    pixels = x.flatten(1, 3)
    samples, count, channels = pixels.shape
    gains, shifts = gains_and_shifts(pixels, norm, channel_moments) if norm else (None, None)
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)
    width = triton.next_power_of_2(channels)
    tile_pixels = max(TILE_VALUES // width, 1)
    smallest, ceiling = fp32_scale_range(LARGEST)
    launch.launch(
        _quantize_pixels, (triton.cdiv(count, tile_pixels), samples), x, codes, scales, gains, shifts, count,
        CHANNELS=channels, WIDTH=width, PIXELS=tile_pixels, GROUP=operands.rotation,
        TO_UNIT_LENGTH=bool(norm and not norm.groups), SMALLEST=smallest, CEILING=ceiling,
        num_warps=tile_pixels * width // (32 * VALUES_PER_THREAD),
    )  # fmt: skip
    return codes, scales


def convolve(operands: Operands, tiling: Tiling) -> Tensor:
    x, geometry, out = operands.x, operands.geometry, empty_result(operands)
    in_channels, out_channels = x.shape[-1], out.shape[-1]
    frames, rows, columns = (axis.outputs for axis in geometry.axes(x.shape[1:4]))
    tiles = triton.cdiv(rows * columns, tiling.rows) * triton.cdiv(out_channels, tiling.channels) * geometry.zoom**2
    others = launch.contiguous(operands.codes, operands.scales, operands.bias, operands.residual)
    launch.launch(
        _convolve, (tiles, len(x) * frames), out, *quantize_pixels(operands), *others,
        *x.shape[1:4], frames, rows, columns, *geometry.before,
        IN=in_channels, OUT=out_channels, TAPS=geometry.taps, STRIDE=geometry.stride, DILATION=geometry.dilation,
        ZOOM=geometry.zoom, STEP=depth_step(in_channels), **tiling.constants(),
    )  # fmt: skip
    return out


def depth_step(in_channels: int) -> int:
    """Sums are rescaled after each step, so a step is as deep as wastes no more than a quarter of the products."""
    return next((step for step in (128, 64) if 4 * in_channels >= 3 * triton.cdiv(in_channels, step) * step), 32)
